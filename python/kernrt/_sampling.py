"""Drawing tokens from logits."""

from numbers import Integral
from typing import Any

from kernrt._op import OPS, Array, Fresh, call, is_array, shape_of

_SAMPLE = OPS["sample"]


def sample(
    logits: Array,
    *,
    seed: int | Array,
    offset: int | Array = 0,
    temperature: float | Array = 1.0,
    out: Array | None = None,
) -> Array:
    """Draw a token from `softmax(logits / temperature)` for each row.

    A token depends on its row's logits, seed, offset and temperature alone. A seed that the rows share is
    also mixed with the row's number, so that equal rows differ.

    Each option is a scalar, an array of one element, or an array of one a row. Pass what changes between
    steps as an array: a scalar freezes in a CUDA graph, and each new one makes JAX compile again.

    Args:
        logits: `[..., vocabulary]`, float16, bfloat16 or float32. NaN counts as -inf.
        seed: Any 64-bit integer, signed or not. An array is int32, int64, uint32 or uint64.
        offset: Likewise. Advance it for each draw with the same seed.
        temperature: 0 takes the greatest logit, and the lowest id among equals. An array is float16, bfloat16
            or float32.
        out: Where to write the result.

    Returns:
        int32 ids, `[...]`. A row with no logit above -inf gives -1.
    """
    return call(
        _SAMPLE,
        logits,
        Fresh(shape_of(logits)[:-1], "int32") if out is None else out,
        *((0, seed) if is_array(seed) else (_as_signed(seed), None)),
        *((0, offset) if is_array(offset) else (_as_signed(offset), None)),
        *((1.0, temperature) if is_array(temperature) else (temperature, None)),
    )[0]


def _as_signed(value: Any) -> Any:
    """The int64 with the bits of a uint64. Anything else is left for the op to take or refuse."""
    if isinstance(value, (int, Integral)) and 2**63 <= int(value) < 2**64:
        return int(value) - 2**64
    return value
