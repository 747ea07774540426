"""Quantisation to FP8 and int8, alone or fused with the op before it."""

from typing import Any

from kernrt._activation import gated_shape
from kernrt._op import OPS, Array, Fresh, call, dtype_name, host_integer, scale_arguments, shape_of

_QUANTIZE = OPS["quantize"]
_QUANTIZE_PER_TENSOR = OPS["quantize_per_tensor"]
_RMSNORM_AND_QUANTIZE = OPS["rmsnorm_and_quantize"]
_ADD_RMSNORM_AND_QUANTIZE = OPS["add_rmsnorm_and_quantize"]
_GATE_AND_QUANTIZE = OPS["gate_and_quantize"]

_DTYPES = ("float8_e4m3fn", "float8_e5m2", "int8")


def quantize(
    x: Array,
    dtype: Any,
    *,
    group_size: int | None = None,
    per_tensor: bool = False,
    scale: float | Array | None = None,
    out: Array | None = None,
    out_scales: Array | None = None,
) -> tuple[Array, Array]:
    """Store `x` in 8 bits, such that real = stored * scale.

    Each row gets a scale, unless one of `group_size`, `per_tensor` and `scale` says otherwise. A computed
    scale maps the greatest magnitude to the dtype's largest value, and is NaN if it covers NaN or infinity.
    Values round to nearest even and saturate.

    Args:
        x: `[..., width]`, float16, bfloat16 or float32.
        dtype: float8_e4m3fn, float8_e5m2 or int8, by name or as any framework's own.
        group_size: Compute a scale for each group of this many elements of a row. The last may be partial.
        per_tensor: Compute one scale for all of `x`.
        scale: Use this one: a number, or a float32 array of one element.
        out: Where to write the quantised values.
        out_scales: Where to write computed scales, with any strides.

    Returns:
        `(quantised, scales)`. Computed scales are float32: `[..., 1]` for rows, `[..., groups]` for groups
        and `[]` for the tensor. A given `scale` is returned as it came.
    """
    shape = shape_of(x)
    if not per_tensor:
        target = target_arguments("quantize", shape, dtype, group_size, scale, out, out_scales)
        out, out_scales = call(_QUANTIZE, x, *target)
        return out, out_scales if scale is None else scale
    if group_size is not None or scale is not None:
        other = "scale" if group_size is None else "group_size"
        raise ValueError(f"quantize: per_tensor and {other} are both given, expected only one of them")
    out = _quantised("quantize", shape, dtype, out)
    out, out_scales = call(
        _QUANTIZE_PER_TENSOR, x, out, Fresh((), "float32") if out_scales is None else out_scales
    )
    return out, out_scales


def rmsnorm_and_quantize(
    x: Array,
    weight: Array,
    dtype: Any,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    group_size: int | None = None,
    scale: float | Array | None = None,
    out: Array | None = None,
    out_scales: Array | None = None,
) -> tuple[Array, Array]:
    """`quantize` the `rmsnorm` of `x` before it is rounded, in one launch. The arguments are theirs.

    Returns:
        `(quantised, scales)`.
    """
    target = target_arguments("rmsnorm_and_quantize", shape_of(x), dtype, group_size, scale, out, out_scales)
    out, out_scales = call(_RMSNORM_AND_QUANTIZE, x, weight, *target, eps, weight_offset)
    return out, out_scales if scale is None else scale


def add_rmsnorm_and_quantize(
    x: Array,
    residual: Array,
    weight: Array,
    dtype: Any,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    group_size: int | None = None,
    scale: float | Array | None = None,
    out: Array | None = None,
    out_scales: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Add `x` to `residual`, and `quantize` the `rmsnorm` of the sum, with no rounding in between.

    The arguments are those of `add_rmsnorm` and `quantize`, but `x` is only read.

    Returns:
        `(quantised, scales, residual)`. `residual` is updated in place. JAX gets a new array.
    """
    target = target_arguments(
        "add_rmsnorm_and_quantize", shape_of(x), dtype, group_size, scale, out, out_scales
    )
    residual, out, out_scales = call(
        _ADD_RMSNORM_AND_QUANTIZE, x, residual, weight, *target, eps, weight_offset
    )
    return out, out_scales if scale is None else scale, residual


def gate_and_quantize(
    x: Array,
    dtype: Any,
    *,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    interleave: bool = False,
    group_size: int | None = None,
    scale: float | Array | None = None,
    out: Array | None = None,
    out_scales: Array | None = None,
) -> tuple[Array, Array]:
    """`quantize` a gated activation of `x` before it is rounded, in one launch.

    Args:
        x: `[..., 2 * width]`, float16, bfloat16 or float32. Each row is `gate` and then `up`.
        activation: "silu", "gelu", "gelu_tanh" or "clamped_swiglu".
        alpha, limit: Those of `clamped_swiglu`. The other activations take none.
        interleave: Whether `gate` is `x[..., 0::2]` and `up` is `x[..., 1::2]` instead.
        dtype, group_size, scale, out, out_scales: Those of `quantize`, for rows of `width`.

    Returns:
        `(quantised, scales)`.
    """
    target = target_arguments("gate_and_quantize", gated_shape(x), dtype, group_size, scale, out, out_scales)
    out, out_scales = call(_GATE_AND_QUANTIZE, x, *target, activation, alpha, limit, interleave)
    return out, out_scales if scale is None else scale


def _quantised(op: str, shape: tuple[int, ...], dtype: Any, out: Array | None) -> Array:
    name = dtype_name(op, "dtype", dtype)
    if name not in _DTYPES:
        raise TypeError(f"{op}: dtype is {name}, expected float8_e4m3fn, float8_e5m2 or int8")
    if out is None:
        return Fresh(shape, name)
    # What has no dtype is no array, which the call refuses.
    if (out_name := dtype_name(op, "out", getattr(out, "dtype", name))) != name:
        raise TypeError(f"{op}: out has dtype {out_name}, expected {name}")
    return out


def target_arguments(
    op: str,
    shape: tuple[int, ...],
    dtype: Any,
    group_size: int | None,
    scale: float | Array | None,
    out: Array | None,
    out_scales: Array | None,
) -> tuple[Any, ...]:
    """The native arguments that say how values of `shape` are stored."""
    size = 0 if group_size is None else host_integer(op, "group_size", group_size)
    if group_size is not None and size < 1:
        raise ValueError(f"{op}: group_size is {size}, expected 1 or more")
    if scale is not None and (group_size is not None or out_scales is not None):
        other = "out_scales" if group_size is None else "group_size"
        raise ValueError(f"{op}: scale and {other} are both given, expected only one of them")
    if scale is None and out_scales is None:
        groups = (shape[-1] + size - 1) // size if group_size is not None and shape else 1
        out_scales = Fresh((*shape[:-1], groups), "float32")
    return _quantised(op, shape, dtype, out), out_scales, size, *scale_arguments(scale)
