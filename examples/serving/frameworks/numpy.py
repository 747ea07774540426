"""NumPy: eager, on the CPU."""

from typing import Any

from numpy.typing import NDArray

from serving.frameworks.base import Array, Framework


class NumPy(Framework):
    @staticmethod
    def finds_gpu() -> bool:
        return False

    def array(self, values: NDArray[Any]) -> Array:
        return values
