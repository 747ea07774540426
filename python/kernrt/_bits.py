"""Masks that hold a bit for each element."""

from kernrt._op import OPS, Array, Fresh, call, like, shape_of

_APPLY_TOKEN_BITMASK = OPS["apply_token_bitmask"]
_PACKBITS = OPS["packbits"]
_SEGMENT_PACKBITS = OPS["segment_packbits"]


def apply_token_bitmask(logits: Array, bitmask: Array, *, indices: Array | None = None) -> Array:
    """Set the logits of the tokens that a grammar forbids to -inf.

    Args:
        logits: `[..., vocabulary]`, float16, bfloat16 or float32.
        bitmask: `[..., words]`, int32 or uint32. Token `t` is bit `t % 32` of word `t // 32`, and 1 allows
            it. Logits beyond the mask stay as they are, and bits beyond the vocabulary are ignored.
        indices: `[count]`, int32 or int64: the only rows to mask, each by the same row of `bitmask`. -1 is
            padding. The other two arrays are then 2-D, and may differ in their number of rows.

    Returns:
        `logits`, updated in place. JAX gets a new array, with no copy if `logits` is donated.
    """
    return call(_APPLY_TOKEN_BITMASK, logits, bitmask, indices)[0]


def packbits(x: Array, *, bitorder: str = "big", out: Array | None = None) -> Array:
    """Pack the last axis eight elements to a byte, as `numpy.packbits(x, axis=-1)` does.

    Args:
        x: `[..., length]`, bool, int8 or uint8. An element that is not 0 gives a 1.
        bitorder: "big" puts a byte's first element in its highest bit. Attention's masks are "little".
        out: Where to write the result, `[..., ceil(length / 8)]` of uint8.
    """
    if out is None:
        out = Fresh((*shape_of(x)[:-1], (_length_of(x) + 7) // 8), "uint8")
    return call(_PACKBITS, x, out, bitorder)[0]


def segment_packbits(
    x: Array, indptr: Array, *, bitorder: str = "big", out: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Pack each segment of `x` from a byte of its own on, and return `(packed, packed_indptr)`.

    `packed` has `(length + 7 * segments) // 8` bytes, which suffice for any segments. Those after the last
    segment are zero. `packed_indptr` says where each segment begins in it, and has the dtype of `indptr`.

    Args:
        x: `[length]`, bool, int8 or uint8.
        indptr: `[segments + 1]`, int32 or int64: where each segment begins. It may end before `x` does.
        bitorder: As in `packbits`.
        out: Two arrays to write. The first may be longer than is needed.
    """
    if out is None:
        segments = max(_length_of(indptr) - 1, 0)
        out = Fresh(((_length_of(x) + 7 * segments) // 8,), "uint8"), like(indptr)
    elif not isinstance(out, (tuple, list)) or len(out) != 2:
        got = f"{len(out)} items" if isinstance(out, (tuple, list)) else f"type {type(out).__name__}"
        raise TypeError(f"segment_packbits: out has {got}, expected a tuple (packed, packed_indptr)")
    packed, packed_indptr = call(_SEGMENT_PACKBITS, x, indptr, *out, bitorder)
    return packed, packed_indptr


def _length_of(array: Array) -> int:
    """That of the last axis, or 0 for what has none: the call then refuses it by name."""
    return (0, *shape_of(array))[-1]
