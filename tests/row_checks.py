"""What the tests of the row ops share: error bounds, and arrays laid out in awkward ways."""

import mmap

import ml_dtypes
import numpy as np

from backends import DTYPES, ROUNDING

# The relative error of one fp32 operation.
UNIT = ROUNDING["float32"]
MAP_NORESERVE = 0x4000


def assert_rounded(actual, expected, dtype, arithmetic_error):
    """`actual` is what storing gives, of a value within `arithmetic_error` of `expected`."""
    assert actual.dtype == DTYPES[dtype]
    assert actual.shape == expected.shape
    underflow = float(ml_dtypes.finfo(DTYPES[dtype]).smallest_subnormal) / 2
    bound = arithmetic_error + ROUNDING[dtype] * (np.abs(expected) + arithmetic_error) + underflow
    np.testing.assert_array_less(np.abs(actual.astype(np.float64) - expected) / bound, 1 + 1e-9)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"))


class Padded:
    """`view` holds `values` inside a larger array, so that no two of its axes collapse into one.

    Its rows start on 16 bytes, plus `shift` elements.
    """

    FILL = 7

    def __init__(self, backend, values, shift=0):
        *leading, width = values.shape
        self._backend = backend
        self._inside = (*(slice(1, size + 1) for size in leading), slice(8 + shift, 8 + shift + width))
        whole = np.full((*(size + 2 for size in leading), width // 8 * 8 + 32), self.FILL, values.dtype)
        whole[self._inside] = values
        self._whole = backend.array(whole)
        self.view = self._whole[self._inside]

    def read(self):
        """The view's values. Nothing around them may have changed."""
        whole = self._backend.numpy(self._whole)
        values = whole[self._inside].copy()
        whole[self._inside] = self.FILL
        assert (whole == self.FILL).all()
        return values


def huge_zeros(backend, shape):
    """float16 zeros that on the CPU take memory only where they are touched."""
    if backend.framework == "cupy":
        import cupy

        return cupy.zeros(shape, np.float16)
    if backend.on_gpu:
        import torch

        return torch.zeros(shape, dtype=torch.float16, device="cuda")
    memory = mmap.mmap(-1, 2 * int(np.prod(shape)), flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    zeros = np.frombuffer(memory, np.float16).reshape(shape)
    if backend.framework == "torch":
        import torch

        return torch.from_numpy(zeros)
    return zeros
