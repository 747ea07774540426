"""JAX: the step is jitted once for each shape, and its caches are donated so that none is copied."""

from typing import Any

import jax
from numpy.typing import NDArray

from kernrt.jax import chain
from serving.frameworks.base import Array, Framework, Step


class Jax(Framework):
    needs_fixed_shapes = True

    def __init__(self, device: str, dtype: str, device_index: int = 0) -> None:
        super().__init__(device, dtype)
        self._device_index = device_index

    @staticmethod
    def finds_gpu() -> bool:
        return bool(jax.default_backend() == "gpu")

    def array(self, values: NDArray[Any]) -> Array:
        return jax.device_put(values, jax.devices(self.device)[self._device_index])

    def compile(self, step: Step) -> Step:
        jitted: Step = jax.jit(
            chain(step),
            donate_argnames="caches",
            static_argnames="shape",
            compiler_options={"xla_gpu_graph_min_graph_size": 1},  # or a chain is too few calls for a graph
        )
        return jitted
