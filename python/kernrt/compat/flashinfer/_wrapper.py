"""The methods that the wrappers of attention have in common."""

import torch
from torch import Tensor

from kernrt.compat.flashinfer._batch import Batch


class Wrapper:
    _batch: Batch

    @property
    def device(self) -> torch.device:
        return self._batch.schedule.device

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """Nothing to do: scratch comes from PyTorch's allocator."""

    def end_forward(self) -> None:
        """Deprecated. Nothing to do, as in FlashInfer."""

    def _op(self, method: str) -> str:
        return f"{type(self).__name__}.{method}"


class GraphWrapper(Wrapper):
    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._batch.schedule.is_fixed
