"""Matrix products: plain, quantised and grouped."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kernrt._op import OPS, Array, Fresh, call, dtype_name, host_integer, scale_arguments, shape_of
from kernrt._quantize import target_arguments

_GEMM = OPS["gemm"]
_LINEAR = OPS["linear"]
_GATED_LINEAR = OPS["gated_linear"]
_GATED_LINEAR_AND_QUANTIZE = OPS["gated_linear_and_quantize"]
_GROUPED_LINEAR = OPS["grouped_linear"]

_OUT_DTYPES = ("bfloat16", "float16", "float32", "int32")

_overrides = ""


def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """Compute `alpha * a @ b + beta * c`, with sums in fp32. float32 operands are never rounded to TF32.

    Args:
        a: `[..., M, K]`, float16, bfloat16 or float32. Either of the last two axes may be the dense one.
        b: `[..., K, N]`, likewise and of the same dtype. The leading axes of the two broadcast.
        c: Broadcasts to the result, with any strides and any of those dtypes. It is not read if `beta` is 0.
        transpose_a, transpose_b: Whether `a` is `[..., K, M]`, and `b` is `[..., N, K]`. They serve JAX,
            which has no transposed views.
        out_dtype: float16, bfloat16 or float32. By default that of `out`, or else of `a`.
        batch_invariant: Make each row's bits independent of the other rows and of their number.
        out: Where to write the result. It may be `c`, which is otherwise left as it is.

    Returns:
        `[..., M, N]`.
    """
    shape = _product_shape(shape_of(a), shape_of(b), transpose_a, transpose_b)
    out = _output("gemm", shape, a, out_dtype, out)
    return call(_GEMM, a, b, c, out, alpha, beta, transpose_a, transpose_b, batch_invariant, _overrides)[0]


def linear(
    x: Array,
    weight: Array,
    *,
    bias: Array | None = None,
    x_scale: float | Array | None = None,
    weight_scale: float | Array | None = None,
    weight_zero: Array | None = None,
    block: tuple[int, int] | None = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    next_weight: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Compute `x @ weight.T + bias`, where real = stored * scale for quantised operands.

    A scale array has the axes of its operand, with one element for the last, or one for each block of it. An
    axis of size 1 broadcasts, and so do last axes that are left off. For `[M, K]`, one scale is `[]`, and one
    a row is `[M]` or `[M, 1]`. For `[B, M, K]`, one a batch is `[B]` or `[B, 1, 1]`. Scales and the bias may
    have any strides. On a GPU, the rows of a quantised `weight` and of its `x` must start on 16 bytes.

    Args:
        x: `[..., K]`: float16, bfloat16, float32, float8_e4m3fn, float8_e5m2 or int8.
        weight: `[N, K]`, or `[B, N, K]` for `x` of `[..., B, M, K]`. It has the dtype of `x`, or the other
            FP8 type. Beside a 16-bit `x` it may be 4-bit, as `pack_int4` gives it. It may be a transposed
            view unless it is quantised.
        bias: `[N]` or `[B, N]`, float16, bfloat16 or float32.
        x_scale: For an 8-bit `x`: a number or a float32 array.
        weight_scale: The same for an 8-bit weight. A 4-bit weight needs an array of the dtype of `x`.
        weight_zero: For a 4-bit weight: int8 zero points, shaped as a scale. real = (stored - zero) * scale,
            and the default is 8.
        block: The rows and columns of the weight that share a scale; the last blocks may be partial. For FP8
            it is `(128, 128)`, and `x_scale` then has a scale for each 128 elements of a row, or of 128
            rows. For 4 bits it is `(1, G)`, with `G` a multiple of 32.
        out_dtype: float16, bfloat16 or float32; or int32 for the exact sums of int8 with no scales or bias.
            By default that of `out`, or else of `x`, or bfloat16 if `x` has 8 bits.
        batch_invariant: Make each row's bits independent of the other rows and of their number.
        next_weight: The weight of the next product, of any dtype and shape. It changes no result: with few
            rows, a part of it is drawn into the GPU's cache while the kernels between the two run.
        out: Where to write the result.

    Returns:
        `[..., N]`.
    """
    out = _output("linear", shape_of(x)[:-1] + shape_of(weight)[-2:-1], x, out_dtype, out)
    scaling = _scaling("linear", x_scale, weight_scale, weight_zero, block)
    return call(_LINEAR, x, weight, out, bias, *scaling, batch_invariant, _overrides, next_weight)[0]


def gated_linear(
    x: Array,
    weight: Array,
    *,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    interleave: bool = False,
    bias: Array | None = None,
    x_scale: float | Array | None = None,
    weight_scale: float | Array | None = None,
    weight_zero: Array | None = None,
    block: tuple[int, int] | None = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """Compute the gated activation of `linear(x, weight)`: the first half of an MLP.

    The bits are those of the two ops in turn. On Hopper, 16-bit operands take one launch where that pays.

    Args:
        x: `[..., K]`.
        weight: `[2 * N, K]`, or `[2 * N, K / 8]` if 4-bit: the gates, and then the ups.
        activation, alpha, limit, interleave: Those of `gate_and_quantize`.
        bias, x_scale, weight_scale, weight_zero, block, out_dtype, batch_invariant, out: Those of `linear`.

    Returns:
        `[..., N]`.
    """
    out = _output("gated_linear", _gated_shape(x, weight), x, out_dtype, out)
    gate = activation, alpha, limit, interleave
    scaling = _scaling("gated_linear", x_scale, weight_scale, weight_zero, block)
    return call(_GATED_LINEAR, x, weight, out, *gate, bias, *scaling, batch_invariant, _overrides)[0]


def gated_linear_and_quantize(
    x: Array,
    weight: Array,
    dtype: Any,
    *,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    interleave: bool = False,
    bias: Array | None = None,
    x_scale: float | Array | None = None,
    weight_scale: float | Array | None = None,
    weight_zero: Array | None = None,
    block: tuple[int, int] | None = None,
    batch_invariant: bool = False,
    group_size: int | None = None,
    scale: float | Array | None = None,
    out: Array | None = None,
    out_scales: Array | None = None,
) -> tuple[Array, Array]:
    """Compute `gate_and_quantize` of `linear(x, weight)`: the first half of a quantised MLP.

    The bits are those of the two ops in turn. On Hopper, e4m3 takes one launch where that pays.

    Args:
        x, weight, activation, alpha, limit, interleave: Those of `gated_linear`.
        bias, x_scale, weight_scale, weight_zero, block, batch_invariant: Those of `linear`.
        dtype, group_size, scale, out, out_scales: Those of `quantize`, for rows of `N`.

    Returns:
        `(quantised, scales)`.
    """
    op = "gated_linear_and_quantize"
    target = target_arguments(op, _gated_shape(x, weight), dtype, group_size, scale, out, out_scales)
    gate = activation, alpha, limit, interleave
    scaling = _scaling(op, x_scale, weight_scale, weight_zero, block)
    out, out_scales = call(
        _GATED_LINEAR_AND_QUANTIZE, x, weight, *target, *gate, bias, *scaling, batch_invariant, _overrides
    )
    return out, out_scales if scale is None else scale


def grouped_linear(
    x: Array,
    weights: Array,
    indptr: Array,
    *,
    weight_indices: Array | None = None,
    bias: Array | None = None,
    x_scale: float | Array | None = None,
    weight_scale: float | Array | None = None,
    weight_zero: Array | None = None,
    block: tuple[int, int] | None = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """Apply `linear` to each group of rows, with a weight of its own, in one launch.

    The groups are read on the device, so a captured call serves any later ones. Rows that are in no group, or
    in one whose index is -1, give zeros.

    Args:
        x: `[T, K]`.
        weights: `[W, N, K]`, or `[W, N, K / 8]` if 4-bit.
        indptr: `[groups + 1]`, int32 or int64. Group `g` is rows `indptr[g]` up to `indptr[g + 1]`.
        weight_indices: `[groups]`, int32 or int64: the weight of each group. By default it is `g`.
        bias: `[W, N]` or `[N]`.
        x_scale, weight_scale, weight_zero, block, out_dtype, batch_invariant, out: Those of `linear`. Scales
            and zero points of the weights begin with the axis of `W`.

    Returns:
        `[T, N]`.
    """
    out = _output("grouped_linear", shape_of(x)[:-1] + shape_of(weights)[-2:-1], x, out_dtype, out)
    scaling = _scaling("grouped_linear", x_scale, weight_scale, weight_zero, block)
    return call(
        _GROUPED_LINEAR, x, weights, indptr, weight_indices, out, bias, *scaling, batch_invariant, _overrides
    )[0]


@contextmanager
def overridden(**choices: int) -> Iterator[None]:
    """Force the kernels' own choices in every thread, for tests and sweeps. `gemm::Overrides` names them."""
    global _overrides
    outer, _overrides = _overrides, ",".join(f"{name}={int(value)}" for name, value in choices.items())
    try:
        yield
    finally:
        _overrides = outer


def _product_shape(
    a: tuple[int, ...], b: tuple[int, ...], transpose_a: bool, transpose_b: bool
) -> tuple[int, ...]:
    """The shape of `a @ b`. Any will do for operands that do not fit, since the call refuses them."""
    if len(a) < 2 or len(b) < 2:
        return ()
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    leading = [of_b if of_a == 1 else of_a for of_a, of_b in zip(a[:-2], b[:-2], strict=True)]
    return (*leading, a[-1 if transpose_a else -2], b[-2 if transpose_b else -1])


def _gated_shape(x: Array, weight: Array) -> tuple[int, ...]:
    return shape_of(x)[:-1] + tuple(rows // 2 for rows in shape_of(weight)[-2:-1])


def _output(op: str, shape: tuple[int, ...], x: Array, out_dtype: Any, out: Array | None) -> Array:
    if out_dtype is None:
        if out is not None:
            return out
        dtype: Any = getattr(x, "dtype", None)
        return Fresh(shape, dtype if getattr(dtype, "itemsize", 0) > 1 else "bfloat16")
    name = dtype_name(op, "out_dtype", out_dtype)
    if name not in _OUT_DTYPES:
        raise TypeError(
            f"{op}: out_dtype is {name}, expected float16, bfloat16 or float32, or int32 from int8"
        )
    if out is None:
        return Fresh(shape, name)
    # What has no dtype is no array, which the call refuses.
    if (out_name := dtype_name(op, "out", getattr(out, "dtype", name))) != name:
        raise TypeError(f"{op}: out has dtype {out_name}, expected out_dtype, {name}")
    return out


def _scaling(
    op: str,
    x_scale: float | Array | None,
    weight_scale: float | Array | None,
    weight_zero: Array | None,
    block: tuple[int, int] | None,
) -> tuple[Any, ...]:
    """The native arguments that say how the operands are dequantised."""
    rows = depth = 0
    if block is not None:
        if not isinstance(block, (tuple, list)) or len(block) != 2:
            raise TypeError(f"{op}: block is {block!r}, expected a pair of integers")
        rows, depth = host_integer(op, "block", block[0]), host_integer(op, "block", block[1])
        if rows < 1 or depth < 1:
            raise ValueError(f"{op}: block is ({rows}, {depth}), expected sizes of 1 or more")
    return *scale_arguments(x_scale), *scale_arguments(weight_scale), weight_zero, rows, depth
