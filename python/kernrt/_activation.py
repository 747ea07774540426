"""Gated activations."""

from kernrt._op import OPS, Array, Fresh, call, shape_of

_SILU_AND_MUL = OPS["silu_and_mul"]


def silu_and_mul(x: Array, *, out: Array | None = None) -> Array:
    """Return `silu(gate) * up`, computed in fp32, where each row of `x` is `gate` and then `up`.

    Args:
        x: `[..., 2 * width]`, float16, bfloat16 or float32.
        out: Where to write the result, `[..., width]`. It may be the gate half of `x`.
    """
    return call(_SILU_AND_MUL, x, _half_as_wide(x) if out is None else out)[0]


def _half_as_wide(x: Array) -> Fresh:
    shape = shape_of(x)
    return Fresh((*shape[:-1], shape[-1] // 2) if shape else (), getattr(x, "dtype", None))
