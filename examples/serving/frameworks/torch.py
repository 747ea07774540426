"""PyTorch: eager on the CPU, and one CUDA graph for each shape on a GPU."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from serving.frameworks.base import Array, Framework, Step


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
        return CapturedStep(step) if self.device == "cuda" else super().compile(step)


class CapturedStep:
    """The plan is in the graph, so a replay serves any lengths. The weights and caches must not move."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._by_shape: dict[Any, tuple[Any, Array, tuple[Array, Array, Any]]] = {}

    def __call__(self, weights: Any, caches: Any, packed: Array, shape: Any) -> tuple[Array, Array, Any]:
        on_host = torch.from_numpy(packed)
        if shape not in self._by_shape:
            graph, on_gpu = torch.cuda.CUDAGraph(), on_host.cuda()
            # cuBLAS cannot start up inside a capture. Running a step twice writes the same cache entries.
            self._step(weights, caches, on_gpu, shape)
            with torch.cuda.graph(graph):
                self._by_shape[shape] = graph, on_gpu, self._step(weights, caches, on_gpu, shape)
        graph, on_gpu, outputs = self._by_shape[shape]
        on_gpu.copy_(on_host)
        graph.replay()
        return outputs
