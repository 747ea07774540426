"""NumPy, whose BLAS has no 16-bit types: matmuls run in fp32 and are rounded."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serving.frameworks.base import Array, Framework


class NumPy(Framework):
    @staticmethod
    def finds_gpu() -> bool:
        return False

    def array(self, values: NDArray[Any]) -> Array:
        return values

    def for_matmul(self, weight: Array) -> Array:
        return weight.astype(np.float32, copy=False)

    def matmul(self, x: Array, weight: Array) -> Array:
        return (x.astype(np.float32, copy=False) @ weight.T).astype(x.dtype, copy=False)
