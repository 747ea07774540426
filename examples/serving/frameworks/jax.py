"""JAX: the step is jitted once for each shape, and its caches are donated so that none is copied."""

from typing import Any

import jax
from numpy.typing import NDArray

from serving.frameworks.base import Array, Framework, Step


class Jax(Framework):
    needs_fixed_shapes = True

    @staticmethod
    def finds_gpu() -> bool:
        return bool(jax.default_backend() == "gpu")

    def array(self, values: NDArray[Any]) -> Array:
        return jax.device_put(values, jax.devices(self.device)[0])

    def compile(self, step: Step) -> Step:
        jitted: Step = jax.jit(step, donate_argnames="caches", static_argnames="shape")
        return jitted
