"""Gated activations."""

from kernrt._op import OPS, Array, Fresh, call, shape_of

_SILU_AND_MUL = OPS["silu_and_mul"]
_GELU_AND_MUL = OPS["gelu_and_mul"]
_CLAMPED_SWIGLU = OPS["clamped_swiglu"]


def silu_and_mul(x: Array, *, out: Array | None = None) -> Array:
    """Return `silu(gate) * up`, computed in fp32, where each row of `x` is `gate` and then `up`.

    Args:
        x: `[..., 2 * width]`, float16, bfloat16 or float32.
        out: Where to write the result, `[..., width]`. It may be the gate half of `x`.
    """
    return call(_SILU_AND_MUL, x, _half_as_wide(x) if out is None else out)[0]


def gelu_and_mul(x: Array, *, approximate: str = "none", out: Array | None = None) -> Array:
    """Return `gelu(gate) * up`, computed in fp32, where each row of `x` is `gate` and then `up`.

    Args:
        x: `[..., 2 * width]`, float16, bfloat16 or float32.
        approximate: "none" for the GELU that is defined by erf, or "tanh".
        out: Where to write the result, `[..., width]`. It may be the gate half of `x`.
    """
    return call(_GELU_AND_MUL, x, _half_as_wide(x) if out is None else out, approximate)[0]


def clamped_swiglu(
    x: Array, *, alpha: float = 1.702, limit: float = 7.0, interleave: bool = False, out: Array | None = None
) -> Array:
    """Return gpt-oss's `(up + 1) * gate * sigmoid(alpha * gate)`, computed in fp32 after clamping.

    Args:
        x: `[..., 2 * width]`, float16, bfloat16 or float32. Each row is `gate` and then `up`.
        alpha: The sigmoid's slope.
        limit: `gate` is clamped to at most this, and `up` to within plus or minus this.
        interleave: Whether `gate` is `x[..., 0::2]` and `up` is `x[..., 1::2]` instead.
        out: Where to write the result, `[..., width]`. Without `interleave` it may be the gate half of `x`.
    """
    return call(_CLAMPED_SWIGLU, x, _half_as_wide(x) if out is None else out, alpha, limit, interleave)[0]


def gated_shape(x: Array) -> tuple[int, ...]:
    shape = shape_of(x)
    return (*shape[:-1], shape[-1] // 2) if shape else ()


def _half_as_wide(x: Array) -> Fresh:
    return Fresh(gated_shape(x), getattr(x, "dtype", None))
