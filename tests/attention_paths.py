"""Small batches that between them take every path through the kernels, for an option to be tried on each."""

from typing import NamedTuple

import numpy as np
import pytest

from attention_batches import Batch
from backends import BACKENDS


class Kernels(NamedTuple):
    """A device, and on a GPU the choice of a long-query kernel. The framework makes no difference to them."""

    backend: object
    portable: int = 0

    @property
    def name(self):
        return ("portable" if self.portable else "gpu") if self.backend.on_gpu else "cpu"

    def plan(self, batch, promises=False, **tuning):
        return batch.plan(self.backend, promises, portable=self.portable, **tuning)

    def run(self, batch, promises=False, **tuning):
        return batch.run(self.backend, self.plan(batch, promises, **tuning))

    def verify(self, batch, promises=False, **tuning):
        batch.verify(self.backend, promises, portable=self.portable, **tuning)


class Path(NamedTuple):
    kv_lens: list
    qo_lens: list | None
    planning: dict

    def batch(self, **options):
        return Batch(self.kv_lens, self.qo_lens, **options)

    def verify(self, kernels, batch):
        kernels.verify(batch, **self.planning)


# For four query heads to a KV head.
PATHS = {
    "decode": Path([1, 17, 0, 65, 300, 33], None, {"ctas": 2, "cluster": -1}),
    "split decode": Path([1100, 3, 600], None, {"min_share": 1, "cluster": -1}),
    "cluster": Path([900, 0, 70], None, {"promises": True, "cluster": 4}),
    "verification": Path([150, 40, 5, 600], [8, 5, 7, 1], {"promises": True}),
    "prefill": Path([33, 200, 420, 20], [33, 140, 45, 30], {"promises": True, "ctas": 3}),
    "split prefill": Path([1500], [40], {}),
    "mixed": Path([40, 0, 700, 7, 260, 64, 3], [1, 1, 50, 0, 3, 5, 9], {}),
}
LONG_PATHS = ["prefill", "split prefill", "mixed"]
MIXED = PATHS["mixed"]

_GPU = [backend for backend in BACKENDS if backend.on_gpu and backend.has_views][:1]
KERNELS = [Kernels(BACKENDS[0]), *(Kernels(backend, portable) for backend in _GPU for portable in (0, 1))]

each_kernel = pytest.mark.parametrize("kernels", KERNELS, ids=lambda kernels: kernels.name)
each_gpu_kernel = pytest.mark.parametrize(
    "kernels", KERNELS[1:], ids=lambda kernels: getattr(kernels, "name", "absent")
)
each_path = pytest.mark.parametrize(
    ("kernels", "path"),
    [
        pytest.param(kernels, path, id=f"{kernels.name}-{name}")
        for kernels in KERNELS
        for name, path in PATHS.items()
        if name in LONG_PATHS or not kernels.portable
    ],
)


def assert_rows(results, outputs, key_counts):
    """Each token's output is exactly one number, and its log-sum-exp that of so many scores of 0."""
    out, lse = results
    np.testing.assert_array_equal(out, np.broadcast_to(np.reshape(outputs, (-1, 1, 1)), out.shape))
    with np.errstate(divide="ignore"):
        expected = np.broadcast_to(np.log(key_counts)[:, None], lse.shape)
    np.testing.assert_allclose(lse, expected, rtol=2.0**-21, atol=2.0**-21)


def assert_same_bits(results, expected, message=""):
    """Of float64 copies, which keep the sign of zero."""
    for got, wanted in zip(results, expected, strict=True):
        assert not np.isnan(wanted).any(), message
        np.testing.assert_array_equal(got, wanted, message)
        np.testing.assert_array_equal(np.signbit(got), np.signbit(wanted), message)
