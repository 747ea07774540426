"""CuPy. It runs eagerly, since it refuses cuBLAS calls while a stream is captured."""

from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from serving.frameworks.base import Array, Framework


class CuPy(Framework):
    has_cpu = False
    # Its bfloat16 is experimental.
    gpu_dtype = "float16"

    @staticmethod
    def finds_gpu() -> bool:
        try:
            return bool(cupy.cuda.runtime.getDeviceCount())
        except cupy.cuda.runtime.CUDARuntimeError:
            return False

    def array(self, values: NDArray[Any]) -> Array:
        # As bytes, since cupy.asarray refuses some of ml_dtypes' types.
        return cupy.ndarray(values.shape, values.dtype, cupy.asarray(values.view(np.uint8)).data)

    def matmul(self, x: Array, weight: Array) -> Array:
        # dot hands 16-bit operands to cuBLAS as they are, where matmul may widen them first.
        return x.dot(weight.T)
