"""An array's values and where they are to lie, including in ways that no framework would allow."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

# Fills outputs, scratch and gaps. Read as any dtype it is huge or NaN, and never padding.
JUNK = 0x7F


@dataclass(frozen=True, eq=False)
class Array:
    values: np.ndarray
    strides: tuple | None = None  # in elements; None is dense
    offset: int = 0  # the bytes before it in its allocation
    inside: str | None = None  # another argument, whose allocation it shares
    unseen: int = 0  # bytes that follow the values, and are never copied: attention's scratch is large
    # What the library is told instead of the truth. None of it promises memory that is not there.
    told_shape: tuple | None = None
    told_gpu: int | None = None
    told_dtype: int | None = None
    no_strides: bool = False
    no_memory: bool = False
    read_only: bool = False

    @property
    def shape(self):
        return self.values.shape

    @cached_property
    def byte_strides(self):
        strides = dense_strides(self.shape) if self.strides is None else self.strides
        return tuple(stride * self.values.itemsize for stride in strides)

    def _reaches(self):
        if not self.values.size:
            return []
        return [(size - 1) * stride for size, stride in zip(self.shape, self.byte_strides, strict=True)]

    @cached_property
    def first(self):
        """Where its first element is in its allocation."""
        return self.offset - sum(reach for reach in self._reaches() if reach < 0)

    @cached_property
    def end(self):
        return self.offset + sum(map(abs, self._reaches())) + self.values.itemsize * (self.values.size > 0)

    def view(self, data, margin):
        """Its elements in the bytes of its allocation."""
        if not self.values.size:
            return self.values
        return np.ndarray(self.shape, self.values.dtype, data, margin + self.first, self.byte_strides)


def dense_strides(shape):
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * max(shape[axis + 1], 1)
    return tuple(strides)


def junk(shape, dtype):
    dtype = np.dtype(dtype)
    return np.full(int(np.prod(shape)) * dtype.itemsize, JUNK, np.uint8).view(dtype).reshape(shape)
