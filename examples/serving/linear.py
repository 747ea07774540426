"""A projection, and the ways to quantise its weight."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import kernrt
from serving.frameworks import Array, Framework

QUANTIZATIONS = ("fp8", "int8", "int4")
_INT4_GROUP_SIZES = (128, 64, 32)


class Linear(NamedTuple):
    weight: Array
    bias: Array | None = None
    scale: Array | None = None
    zero: Array | None = None

    def __call__(self, x: Array, before: "Linear | None" = None) -> Array:
        """The weight of the projection that follows is fetched while memory would be idle."""
        options = {"bias": self.bias, "weight_scale": self.scale, "out_dtype": x.dtype}
        options["next_weight"] = before.weight if before else None
        if self.zero is not None:
            group_size = x.shape[-1] // self.zero.shape[-1]
            return kernrt.linear(x, self.weight, weight_zero=self.zero, block=(1, group_size), **options)
        if self.scale is not None:
            x, options["x_scale"] = kernrt.quantize(x, self.weight.dtype)
        return kernrt.linear(x, self.weight, **options)


def load_linear(
    framework: Framework, weight: NDArray[Any], bias: NDArray[Any] | None, quantization: str | None
) -> Linear:
    """8-bit weights get a scale a row, as their inputs will. The inputs of 4-bit weights stay as they are."""
    on_device = None if bias is None else framework.array(bias)
    if quantization is None:
        return Linear(framework.array(weight), on_device)
    if quantization == "int4":
        values, scale, zero = map(framework.array, _round_to_4_bits(weight))
        return Linear(kernrt.pack_int4(values), on_device, scale, zero)
    values, scale = kernrt.quantize(
        framework.array(weight), "int8" if quantization == "int8" else "float8_e4m3fn"
    )
    return Linear(values, on_device, scale)


def _round_to_4_bits(weight: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Values, scales and zero points. Each group's 16 levels span its weights, and one of them is 0."""
    rows, width = weight.shape
    if weight.itemsize != 2:
        raise ValueError(f"int4 weights need bfloat16 or float16, and the dtype is {weight.dtype}")
    group_size = next((size for size in _INT4_GROUP_SIZES if width % size == 0), None)
    if group_size is None:
        raise ValueError(
            "int4 weights need widths that are multiples of 32, "
            f"and the model, or a rank's share of it, has one of {width}"
        )
    groups = weight.astype(np.float32).reshape(rows, -1, group_size)
    least, greatest = groups.min(-1, initial=0), groups.max(-1, initial=0)
    # The floor is for a group of zeros, and float16 holds it.
    scale = np.maximum((greatest - least) / 15, 2.0**-24).astype(weight.dtype)
    step = scale.astype(np.float32)
    zero = np.rint(-least / step).clip(0, 15)
    values = (np.rint(groups / step[..., None]) + zero[..., None]).clip(0, 15)
    return values.astype(np.uint8).reshape(rows, width), scale, zero.astype(np.int8)
