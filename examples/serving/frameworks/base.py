"""What a framework supplies to the engine, with the defaults of an eager one on one device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from numpy.typing import NDArray

import kernrt
from serving.shard import Shard

Array: TypeAlias = Any
# (weights, caches, packed batch, its shape) -> (tokens, logits, caches)
Step: TypeAlias = Callable[[Any, Any, Array, Any], tuple[Array, Array, Any]]
Arrays = TypeVar("Arrays")


class Framework(ABC):
    has_cpu = True
    needs_fixed_shapes = False
    # How many ranks divide the work, and the first of them that is in this process.
    ways = 1
    rank = 0

    def __init__(self, device: str, dtype: str) -> None:
        self.device = device
        self.dtype = dtype

    @staticmethod
    @abstractmethod
    def finds_gpu() -> bool: ...

    @abstractmethod
    def array(self, values: NDArray[Any]) -> Array:
        """The values on the device, in their own dtype. The memory may be shared."""

    def sharded(self, make: Callable[["Framework", Shard], Arrays], axis: int) -> Arrays:
        """What `make` puts on each rank's device. A process with several ranks joins them along `axis`."""
        return make(self, Shard(self.rank, self.ways))

    def sum_and_add_rmsnorm(
        self, x: Array, residual: Array, weight: Array, eps: float
    ) -> tuple[Array, Array]:
        """`kernrt.add_rmsnorm` of the sum of all ranks' `x`."""
        return kernrt.add_rmsnorm(x, residual, weight, eps)

    def check(self) -> None:  # noqa: B027, since most have no such failure
        """Raise if a finished step lost touch with another rank."""

    def compile(self, step: Step) -> Step:
        """The step as it is best run, taking its batch from the host. The caches passed in are used up."""
        return lambda weights, caches, packed, shape: step(weights, caches, self.array(packed), shape)
