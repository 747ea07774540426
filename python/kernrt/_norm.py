"""Normalisation along the last axis."""

from kernrt._op import OPS, Array, call, like

_RMSNORM = OPS["rmsnorm"]
_ADD_RMSNORM = OPS["add_rmsnorm"]
_LAYERNORM = OPS["layernorm"]


def rmsnorm(
    x: Array, weight: Array, eps: float = 1e-6, *, weight_offset: float = 0.0, out: Array | None = None
) -> Array:
    """Return `x / sqrt(mean(x**2) + eps) * (weight + weight_offset)`, computed in fp32.

    Args:
        x: `[..., width]`, float16, bfloat16 or float32.
        weight: `[width]`, of the same dtype.
        eps: Added to the mean square.
        weight_offset: Added to the weight. Gemma's is 1.
        out: Where to write the result. It may be `x`.
    """
    return call(_RMSNORM, x, weight, like(x) if out is None else out, eps, weight_offset)[0]


def add_rmsnorm(
    x: Array, residual: Array, weight: Array, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Array, Array]:
    """Add `x` to `residual`, and replace `x` by the `rmsnorm` of the sum before it is rounded.

    Args:
        x: `[..., width]`, float16, bfloat16 or float32.
        residual: Of the same shape and dtype.
        weight: `[width]`, of the same dtype.
        eps: Added to the mean square.
        weight_offset: Added to the weight. Gemma's is 1.

    Returns:
        `(x, residual)`, updated in place. JAX gets new arrays.
    """
    x, residual = call(_ADD_RMSNORM, x, residual, weight, eps, weight_offset)
    return x, residual


def layernorm(
    x: Array, weight: Array, bias: Array | None = None, eps: float = 1e-5, *, out: Array | None = None
) -> Array:
    """Return `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, computed in fp32.

    Args:
        x: `[..., width]`, float16, bfloat16 or float32.
        weight: `[width]`, of the same dtype or float32.
        bias: Of the shape and dtype of `weight`.
        eps: Added to the variance, which is the mean of the squared deviations.
        out: Where to write the result. It may be `x`.
    """
    return call(_LAYERNORM, x, weight, bias, like(x) if out is None else out, eps)[0]
