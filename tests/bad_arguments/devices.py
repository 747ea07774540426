"""Bytes on the CPU or the GPU."""

import os

import numpy as np

from bad_arguments.arrays import JUNK

MARGIN = 256


class Cpu:
    name, gpu = "cpu", -1

    def __init__(self, sanitized=False):
        # Guard bytes show stray writes. A sanitizer shows reads too, if the allocation ends with the array.
        self.margin = 0 if sanitized else MARGIN

    def allocate(self, size):
        return np.empty(size, np.uint8)

    def write(self, memory, data):
        memory[:] = data

    def read(self, memory):
        return memory

    def address(self, memory):
        return memory.ctypes.data


class Gpu:
    """PyTorch's memory, on its default stream."""

    name, gpu = "cuda:0", 0

    def __init__(self):
        self.margin = 0 if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else MARGIN

    def allocate(self, size):
        import torch

        return torch.full((size,), JUNK, dtype=torch.uint8, device=self.name)

    def write(self, memory, data):
        import torch

        memory.copy_(torch.from_numpy(data))

    def read(self, memory):
        return memory.cpu().numpy()

    def address(self, memory):
        return memory.data_ptr()
