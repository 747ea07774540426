"""The kernel for 4-bit weights and at most eight tokens, forced wherever it can run."""

import pytest

from backends import BACKENDS
from gemm_problems import KINDS, Problem

BACKEND = next((backend for backend in BACKENDS if backend.on_gpu and backend.has_views), None)
pytestmark = pytest.mark.skipif(BACKEND is None, reason="needs a GPU")


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind.weight == "int4"])
def test_exact_sums_on_gpu(kind):
    for shape in ((1, 300, 4640), (3, 17, 32), (8, 2100, 480), (2, 7001, 1056)):
        Problem(kind, *shape, exact=True).verify(BACKEND, matvec=1)


@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", ["float16-int4-128-zeros", "bfloat16-int4-32"])
def test_random_values_on_gpu(kind):
    Problem(kind, 5, 335, 416).verify(BACKEND, matvec=1)


@pytest.mark.parametrize("out_dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("bias", ["float16", "bfloat16", "float32", False])
def test_results_and_biases_of_each_type_on_gpu(out_dtype, bias):
    Problem("float16-int4-64", 2, 40, 256, bias=bias, out_dtype=out_dtype, exact=True).verify(
        BACKEND, matvec=1
    )
