"""CuPy arrays, on the current stream of their GPU."""

import math
from typing import Any

import cupy

from kernrt._declarations import Declaration, Fresh
from kernrt._library import native
from kernrt.adapters._dtypes import dlpack_dtype, known_dtype


def _describe(array: Any) -> tuple[int, tuple[int, ...], tuple[int, ...], int, int, bool]:
    memory = array.data
    return memory.ptr, array.shape, array.strides, dlpack_dtype(array.dtype), memory.device_id, True


def _empty(shape: tuple[int, ...], dtype: Any) -> Any:
    dtype = known_dtype(dtype)
    try:
        return cupy.ndarray(shape, dtype)
    except ValueError:
        # CuPy takes FP8 only with the memory given.
        return cupy.ndarray(shape, dtype, cupy.cuda.alloc(math.prod(shape) * cupy.dtype(dtype).itemsize))


def _allocate(shape: tuple[int, ...], dtype: Any, beside: Any) -> Any:
    if beside.data.device_id == cupy.cuda.runtime.getDevice():
        return _empty(shape, dtype)
    with beside.device:
        return _empty(shape, dtype)


_FRAMEWORK = native.Framework(
    array_name="a CuPy array",
    array_type=cupy.ndarray,
    fresh_type=Fresh,
    describe=_describe,
    allocate=_allocate,
    current_stream=lambda gpu: cupy.cuda.get_current_stream(gpu).ptr,
)


def call(op: Declaration, args: tuple[Any, ...]) -> list[Any]:
    return _FRAMEWORK.call(op.function, args)
