"""A step as one CUDA graph for each shape."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

from serving.frameworks.base import Array, Framework, Step

Outputs: TypeAlias = tuple[Array, Array, Any]
Replay: TypeAlias = Callable[[], None]


class CapturedStep(ABC):
    """The plan is in the graph, so a replay serves any lengths. The weights and caches must not move."""

    def __init__(self, framework: Framework, step: Step) -> None:
        self._framework = framework
        self._step = step
        self._by_shape: dict[Any, tuple[Array, Replay, Outputs]] = {}

    @abstractmethod
    def capture(self, run: Callable[[], Outputs]) -> tuple[Replay, Outputs]: ...

    @abstractmethod
    def overwrite(self, target: Array, values: NDArray[Any]) -> None: ...

    def __call__(self, weights: Any, caches: Any, packed: Array, shape: Any) -> Outputs:
        if shape not in self._by_shape:
            batch = self._framework.array(packed)
            self._by_shape[shape] = batch, *self.capture(lambda: self._step(weights, caches, batch, shape))
        on_gpu, replay, outputs = self._by_shape[shape]
        self.overwrite(on_gpu, packed)
        replay()
        return outputs
