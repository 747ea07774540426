"""What a framework supplies to the engine, with the defaults of an eager one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = Any
# (weights, caches, packed batch, its shape) -> (tokens, logits, caches)
Step: TypeAlias = Callable[[Any, Any, Array, Any], tuple[Array, Array, Any]]


class Framework(ABC):
    has_cpu = True
    needs_fixed_shapes = False

    def __init__(self, device: str, dtype: str) -> None:
        self.device = device
        self.dtype = dtype

    @staticmethod
    @abstractmethod
    def finds_gpu() -> bool: ...

    @abstractmethod
    def array(self, values: NDArray[Any]) -> Array:
        """The values on the device, in their own dtype. The memory may be shared."""

    def compile(self, step: Step) -> Step:
        """The step as it is best run, taking its batch from the host. The caches passed in are used up."""
        return lambda weights, caches, packed, shape: step(weights, caches, self.array(packed), shape)
