"""CuPy: one CUDA graph for each shape."""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from serving.frameworks.base import Array, Framework, Step
from serving.frameworks.graphs import CapturedStep, Outputs, Replay


class CuPy(Framework):
    has_cpu = False
    needs_fixed_shapes = True

    @staticmethod
    def finds_gpu() -> bool:
        try:
            return bool(cupy.cuda.runtime.getDeviceCount())
        except cupy.cuda.runtime.CUDARuntimeError:
            return False

    def array(self, values: NDArray[Any]) -> Array:
        # As bytes, since cupy.asarray refuses some of ml_dtypes' types.
        return cupy.ndarray(values.shape, values.dtype, cupy.asarray(values.view(np.uint8)).data)

    def compile(self, step: Step) -> Step:
        return Graphs(self, step)


class Graphs(CapturedStep):
    def __init__(self, framework: Framework, step: Step) -> None:
        super().__init__(framework, step)
        # What a capture allocates must stay the graphs' own.
        self._memory = cupy.cuda.MemoryPool()

    def capture(self, run: Callable[[], Outputs]) -> tuple[Replay, Outputs]:
        # CuPy compiles its gathers on first use. Running a step twice writes the same cache entries.
        run()
        with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(self._memory.malloc):
            stream.begin_capture()
            outputs = run()
            graph = stream.end_capture()
        return graph.launch, outputs

    def overwrite(self, target: Array, values: NDArray[Any]) -> None:
        target.set(values)
