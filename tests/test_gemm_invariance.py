"""The same inputs give the same bits, and under batch_invariant=True so does the same row."""

import numpy as np
import pytest

import kernrt
from backends import DTYPES
from gemm_problems import DENSE, MAIN_KINDS, Held, Problem, each_kernel, values_of
from row_checks import assert_same_bits

# Integer sums have no order.
each_rounding_kind = pytest.mark.parametrize("kind", [kind for kind in MAIN_KINDS if kind != "int8-sums"])


def sizes_for(kernels):
    """Columns and depth. A GPU would like to split a long sum of few results."""
    return (264, 4112) if kernels.backend.on_gpu else (24, 528)


def invariant(kernels, problem):
    return kernels.run(problem, DENSE, batch_invariant=True)


@each_kernel
@each_rounding_kind
def test_a_row_alone_and_among_others(kernels, kind):
    problem = Problem(kind, 2000, *sizes_for(kernels), out_dtype="float32")
    whole = invariant(kernels, problem)
    problem.part(slice(700, 900)).check(kernels.backend, whole[700:900])
    for count in (1, 3, 40, 100, 300):
        for first in (0, 777, 2000 - count):
            rows = slice(first, first + count)
            assert_same_bits(invariant(kernels, problem.part(rows)), whole[rows])


@each_kernel
@each_rounding_kind
def test_a_row_in_a_group_and_in_linear(kernels, kind):
    indices = [1, 0, 2, 1, 0]
    for indptr in ([0, 1, 4, 44, 344, 444], [0, 1, 2, 2, 5, 7]):
        groups = {"matrices": 3, "indptr": indptr, "weight_indices": indices}
        problem = Problem(kind, indptr[-1], *sizes_for(kernels), **groups, out_dtype="float32")
        whole = invariant(kernels, problem)
        for group, matrix in enumerate(indices):
            rows = slice(indptr[group], indptr[group + 1])
            assert_same_bits(invariant(kernels, problem.part(rows, matrix)), whole[rows])


@each_kernel
@each_rounding_kind
def test_a_matrix_alone_and_in_a_batch(kernels, kind):
    problem = Problem(kind, (6, 3), *sizes_for(kernels), matrices=6, out_dtype="float32")
    whole = invariant(kernels, problem)
    problem.arrays = {name: array[4, ...] for name, array in problem.arrays.items()}
    assert_same_bits(invariant(kernels, problem), whole[4])


@each_kernel
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transpose_a", [False, True])
def test_a_row_of_gemm(kernels, rng, dtype, transpose_a):
    backend, (columns, depth) = kernels.backend, sizes_for(kernels)
    a, b, c = (
        values_of(rng, shape, dtype, False) for shape in [(600, depth), (depth, columns), (600, columns)]
    )
    b = backend.array(b)

    def product(rows):
        own_a = Held(backend, a[rows].T if transpose_a else a[rows]).view
        options = {"alpha": 0.3, "beta": 0.7, "transpose_a": transpose_a, "out_dtype": "float32"}
        with kernels.chosen():
            return backend.numpy(
                kernrt.gemm(own_a, b, backend.array(c[rows]), **options, batch_invariant=True)
            )

    whole = product(slice(None))
    for count in (1, 3, 40, 100, 300):
        assert_same_bits(product(slice(77, 77 + count)), whole[77 : 77 + count])


@each_kernel
@each_rounding_kind
def test_a_call_repeats_its_bits(kernels, kind):
    for rows in (2, 70):
        problem = Problem(kind, rows, *sizes_for(kernels))
        inputs = problem.inputs(kernels.backend)
        with kernels.chosen():
            results = [problem.call(inputs, out_dtype="float32") for _ in range(10)]
        first, *later = map(kernels.backend.numpy, results)
        assert np.isfinite(first).all()
        for result in later:
            assert_same_bits(result, first)
