"""PyTorch: eager on the CPU, and one CUDA graph for each shape on a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from serving.frameworks.base import Array, Framework, Step
from serving.frameworks.graphs import CapturedStep, Outputs, Replay


class PyTorch(Framework):
    def __init__(self, device: str, dtype: str) -> None:
        super().__init__(device, dtype)
        self.needs_fixed_shapes = device == "cuda"

    @staticmethod
    def finds_gpu() -> bool:
        return bool(torch.cuda.is_available())

    def array(self, values: NDArray[Any]) -> Array:
        # As bytes, since from_numpy refuses bfloat16.
        return torch.from_numpy(values.view(np.uint8)).view(getattr(torch, values.dtype.name)).to(self.device)

    def compile(self, step: Step) -> Step:
        return Graphs(self, step) if self.device == "cuda" else super().compile(step)


class Graphs(CapturedStep):
    def capture(self, run: Callable[[], Outputs]) -> tuple[Replay, Outputs]:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog calls CUDA from a thread of its own.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = run()
        return graph.replay, outputs

    def overwrite(self, target: Array, values: NDArray[Any]) -> None:
        target.copy_(torch.from_numpy(values))
