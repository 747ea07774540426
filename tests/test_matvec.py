"""The kernel for at most eight tokens, forced wherever it can run."""

import pytest

from backends import BACKENDS
from gemm_problems import Problem, each_kind, each_main_kind

BACKEND = next((backend for backend in BACKENDS if backend.on_gpu and backend.has_views), None)
pytestmark = pytest.mark.skipif(BACKEND is None, reason="needs a GPU")


@each_kind
def test_exact_sums_on_gpu(kind):
    for shape in ((1, 300, 4640), (3, 17, 32), (8, 139, 2208)):
        Problem(kind, *shape, exact=True).verify(BACKEND, matvec=1)


@pytest.mark.sanitizer
@each_main_kind
def test_random_values_on_gpu(kind):
    Problem(kind, 5, 35, 416).verify(BACKEND, matvec=1)


@pytest.mark.parametrize("out_dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("bias", ["float16", "bfloat16", "float32", False])
def test_results_and_biases_of_each_type_on_gpu(out_dtype, bias):
    Problem("e4m3-e4m3-row", 2, 40, 256, bias=bias, out_dtype=out_dtype, exact=True).verify(BACKEND, matvec=1)
