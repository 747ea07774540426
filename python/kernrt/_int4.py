"""4-bit weights: the layout that `linear` takes, and those of AWQ and GPTQ checkpoints."""

from kernrt._op import OPS, Array, Fresh, call, shape_of

_PACK_INT4 = OPS["pack_int4"]
_REPACK_AWQ = OPS["repack_awq"]
_REPACK_GPTQ = OPS["repack_gptq"]
_DEQUANTIZE_AWQ = OPS["dequantize_awq"]


def pack_int4(values: Array, *, out: Array | None = None) -> Array:
    """Pack 4-bit weights eight to an int32, in the layout that `linear` takes.

    Args:
        values: `[..., N, K]`, uint8 from 0 to 15. K is a multiple of 32.
        out: Where to write the result, `[..., N, K / 8]` of int32.
    """
    if out is None:
        out = Fresh((*shape_of(values)[:-1], _matrix_of(values)[1] // 8), "int32")
    return call(_PACK_INT4, values, out)[0]


def repack_awq(qweight: Array, scales: Array, qzeros: Array) -> tuple[Array, Array, Array]:
    """Turn a layer of an AWQ checkpoint into `(weight, weight_scale, weight_zero)` for `linear`.

    Args:
        qweight: `[..., K, N / 8]`, int32.
        scales: `[..., K / G, N]`, float16 or bfloat16. The group size G is a multiple of 32.
        qzeros: `[..., K / G, N / 8]`, int32.

    Returns:
        int32 `[..., N, K / 8]`, and `[..., N, K / G]` in the dtype of `scales` and in int8. Pass
        `block=(1, G)` with them.
    """
    results = _repacked(scales, words=_matrix_of(qweight)[0] // 8)
    weight, weight_scale, weight_zero = call(_REPACK_AWQ, qweight, scales, qzeros, *results)
    return weight, weight_scale, weight_zero


def repack_gptq(
    qweight: Array, scales: Array, qzeros: Array, *, order: Array | None = None, zero_offset: int = 1
) -> tuple[Array, Array, Array]:
    """Turn a layer of a 4-bit GPTQ checkpoint into `(weight, weight_scale, weight_zero)` for `linear`.

    The results are as those of `repack_awq`.

    Args:
        qweight: `[..., K / 8, N]`, int32.
        scales: `[..., K / G, N]`, float16 or bfloat16. The group size G is a multiple of 32.
        qzeros: `[..., K / G, N / 8]`, int32.
        order: `[K]`, int32 or int64: the stable argsort of an act-order checkpoint's `g_idx`. Packed column
            `k` is the checkpoint's `order[k]`, so `linear` then takes `x[:, order]`.
        zero_offset: What to add to a stored zero point, modulo 16: 1, or 0 for the "gptq_v2" format.
    """
    results = _repacked(scales, words=_matrix_of(qweight)[0])
    weight, weight_scale, weight_zero = call(
        _REPACK_GPTQ, qweight, scales, qzeros, order, *results, zero_offset
    )
    return weight, weight_scale, weight_zero


def dequantize_awq(qweight: Array, scales: Array, qzeros: Array, *, out: Array | None = None) -> Array:
    """Return the weights of a layer of an AWQ checkpoint: `(value - zero point) * scale`, rounded once.

    Args:
        qweight: `[..., K, N / 8]`, int32.
        scales: `[..., K / G, N]`, float16 or bfloat16, for any group size G that divides K.
        qzeros: `[..., K / G, N / 8]`, int32.
        out: Where to write the result, `[..., K, N]` in the dtype of `scales`.
    """
    if out is None:
        depth, words = _matrix_of(qweight)
        out = Fresh((*shape_of(qweight)[:-2], depth, 8 * words), getattr(scales, "dtype", None))
    return call(_DEQUANTIZE_AWQ, qweight, scales, qzeros, out)[0]


def _repacked(scales: Array, words: int) -> tuple[Fresh, Fresh, Fresh]:
    groups, columns = _matrix_of(scales)
    rows = (*shape_of(scales)[:-2], columns)
    return (
        Fresh((*rows, words), "int32"),
        Fresh((*rows, groups), getattr(scales, "dtype", None)),
        Fresh((*rows, groups), "int8"),
    )


def _matrix_of(array: Array) -> tuple[int, ...]:
    """The last two sizes, with 0 for those that are missing: the call then refuses the array by name."""
    return (0, 0, *shape_of(array))[-2:]
