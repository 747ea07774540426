"""grouped_linear: groups of any size, padding, and bad values in the arrays that describe them."""

import numpy as np
import pytest

import fresh_process
from backends import BACKENDS, on
from gemm_problems import (
    DENSE,
    KINDS,
    Layout,
    Problem,
    each_gpu_kernel,
    each_kernel,
    each_kind,
    each_main_kind,
)


def indptr_of(sizes, first=0):
    return np.cumsum([first, *sizes], dtype=np.int32)


@each_kernel
@each_kind
def test_ragged_groups(kernels, kind):
    indptr = indptr_of([3, 0, 130, 1, 17, 0, 64, 9])
    kernels.verify(Problem(kind, 224, 137, 300, indptr=indptr))
    kernels.verify(Problem(kind, 224, 72, 160, indptr=indptr, exact=True))


@each_main_kind
def test_every_framework(backend, kind):
    problem = Problem(kind, 30, 40, 160, matrices=2, indptr=[1, 8, 8, 20, 27], weight_indices=[1, 0, -1, 1])
    problem.check(backend, backend.numpy(problem.call(problem.inputs(backend), out_dtype=problem.out_dtype)))


@each_kernel
@each_main_kind
@pytest.mark.parametrize("groups", [1, 30, 31, 33, 70, 300])
def test_many_small_groups(kernels, rng, kind, groups):
    indptr = indptr_of(rng.integers(4, size=groups) ** 2, first=1)
    kernels.verify(Problem(kind, int(indptr[-1]) + 2, 24, 48, indptr=indptr, exact=True))


@each_kernel
@each_main_kind
def test_uneven_groups(kernels, kind):
    for sizes in [[700, 1, 0, 300], [0] * 100 + [5], [5] + [0] * 100, [128, 256, 64], [1] * 40 + [200]]:
        indptr, indices = indptr_of(sizes), np.arange(len(sizes), dtype=np.int32) % 3
        options = {"matrices": 3, "indptr": indptr, "weight_indices": indices, "exact": True}
        kernels.verify(Problem(kind, sum(sizes), 136, 144, **options))


@each_kernel
@each_main_kind
def test_long_sums(kernels, kind):
    kernels.verify(Problem(kind, 12, 40, 4112, indptr=[1, 3, 3, 10], exact=True))


@each_gpu_kernel
@each_main_kind
def test_more_tiles_than_ctas(kernels, rng, kind):
    indptr = indptr_of(rng.integers(150, size=70), first=3)
    options = {"matrices": 5, "indptr": indptr, "weight_indices": rng.integers(-1, 5, 70), "exact": True}
    kernels.verify(Problem(kind, int(indptr[-1]) + 200, 1100, 144, **options))


@each_kernel
@each_main_kind
def test_padding_gives_zeros_whatever_it_holds(kernels, kind):
    indptr, indices = [140, 150, 170, 171, 320, 330], [2, -1, 0, -1, 2]
    problem = Problem(kind, 500, 41, 160, matrices=4, indptr=indptr, weight_indices=indices, exact=True)
    is_padding = np.ones(500, bool)
    is_padding[[*range(140, 150), 170, *range(320, 330)]] = False
    for name, array in problem.arrays.items():
        if array.dtype.kind not in "iu" and array.ndim and not (name == "x_scale" and len(array) < 500):
            array[is_padding if name in ("x", "x_scale") else [1, 3]] = np.nan
    result = kernels.run(problem)
    assert not result[is_padding].astype(np.float64).any()
    problem.check(kernels.backend, result)


@each_kernel
@each_main_kind
def test_a_group_takes_no_nan_from_its_neighbours(kernels, kind):
    problem = Problem(kind, 40, 41, 150, indptr=[0, 11, 13, 40], exact=True)
    for name, array in problem.arrays.items():
        if array.dtype.kind not in "iu" and array.ndim and name != "x_scale":
            array[slice(11, 13) if name == "x" else 1] = np.nan
    kernels.verify(problem)


@each_kernel
@pytest.mark.parametrize(
    "kind", ["float32", "bfloat16", "e4m3-e4m3-1x128", "int8-sums", "float16-int4-32-zeros"]
)
def test_empty_axes(kernels, kind):
    for rows, columns, depth, groups in [
        (9, 24, 32, {"indptr": [4]}),
        (9, 24, 32, {"indptr": [0], "matrices": 2, "weight_indices": []}),
        (9, 24, 32, {"indptr": [0, 9], "matrices": 0, "weight_indices": [-1]}),
        (9, 24, 32, {"indptr": [9, 9, 9]}),
        (9, 24, 0, {"indptr": [1, 3, 8]}),
        (9, 0, 32, {"indptr": [0, 3, 9]}),
        (0, 24, 32, {"indptr": [0, 0, 0]}),
    ]:
        kernels.verify(Problem(kind, rows, columns, depth, **groups, exact=True))


@each_kernel
@pytest.mark.parametrize("indptr_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_strided_indices_of_either_width(kernels, indptr_dtype, index_dtype):
    backend, indptr, indices = kernels.backend, indptr_dtype([0, 4, 9, 20]), index_dtype([1, -1, 0])
    problem = Problem("bfloat16", 20, 24, 32, matrices=2, indptr=indptr, weight_indices=indices, exact=True)
    inputs = problem.inputs(backend)
    for name in ("indptr", "weight_indices"):
        inputs[name] = backend.array(problem.arrays[name].repeat(3))[::3]
    with kernels.chosen():
        problem.check(backend, backend.numpy(problem.call(inputs)))


@each_kernel
def test_groups_may_share_a_bias_and_scales(kernels):
    for shape in [(), (3,), (1, 24)]:
        problem = Problem("e4m3-e4m3-row", 20, 24, 32, indptr=[0, 4, 9, 18], exact=True)
        problem.arrays |= {"bias": problem.arrays["bias"][0], "weight_scale": problem.scales(shape)}
        kernels.verify(problem)


# The indptr and weight_indices of 20 rows and 3 weights, and what checking says.
FAULTS = [
    ([0, 5, 20], [0, 3], r"weight_indices\[1\] is 3, expected -1 or one of 3 weights"),
    ([0, 5, 5], [0, -2], r"weight_indices\[1\] is -2"),
    ([-1, 5, 20], [0, 1], r"indptr\[0\] is -1, expected 0 to the 20 rows of x"),
    ([0, 5, 4], [0, 1], r"indptr\[2\] is 4, expected 5 to"),
    ([0, 5, 21], [0, 1], r"indptr\[2\] is 21"),
]


def assert_raises_for_faults(backend):
    for indptr, indices, message in FAULTS:
        problem = Problem("float16", 20, 8, 16, matrices=3, indptr=indptr, weight_indices=indices)
        with backend.raises_for_bad_values(f"grouped_linear: {message}"):
            problem.run(backend)
    Problem("float16", 20, 8, 16, indptr=[0, 5, 20]).verify(backend)


@on(gpu=False)
def test_the_cpu_raises_for_bad_values(backend):
    assert_raises_for_faults(backend)


def assert_gpus_raise():
    for backend in BACKENDS:
        if backend.on_gpu:
            assert_raises_for_faults(backend)


@pytest.mark.skipif(not any(backend.on_gpu for backend in BACKENDS), reason="needs a GPU")
def test_a_gpu_raises_when_asked_to_check():
    # Nothing is checked during a capture, so XLA must make no graphs.
    fresh_process.call(assert_gpus_raise, KERNRT_CHECK="1", XLA_FLAGS="--xla_gpu_enable_command_buffer=")


@each_gpu_kernel
@each_main_kind
def test_a_bad_index_marks_its_rows_alone(kernels, kind):
    indptr = [2, 5, 140, 150, 151, 160, 170, 200]
    for indices in (
        np.int32([0, 3, 1, -2, -1, 2**31 - 1, 2]),
        np.int64([2**32, 0, -(2**32), 1, 2**32 - 1, 2, -(2**63)]),
    ):
        kernels.verify(
            Problem(kind, 203, 41, 160, matrices=3, indptr=indptr, weight_indices=indices, exact=True)
        )


MALFORMED = [
    np.int32([0, 150, 30, 200]),
    np.int32([-100, 50, 120, 300]),
    np.int32([200, 100, 50, 0]),
    np.int32([0, 2**31 - 1, -(2**31), 200]),
    np.int64([-(2**63), 2**32 + 5, 7, 2**63 - 1]),
    np.int32([0, 200] * 50),
]


def with_indptr(kind, indptr):
    indices = np.arange(len(indptr) - 1) % 3
    return Problem(kind, 200, 41, 160, matrices=3, indptr=indptr, weight_indices=indices)


@each_gpu_kernel
@each_main_kind
def test_a_malformed_indptr_writes_nothing_outside(kernels, kind):
    for indptr in MALFORMED:
        result = kernels.run(with_indptr(kind, indptr), Layout(margin=300))
        assert not np.isnan(result.astype(np.float64)).any(), "the memory around an input was read"
    kernels.verify(with_indptr(kind, [0, 30, 150, 200]))


@each_gpu_kernel
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "kind", ["float32", "bfloat16", "e4m3-e4m3-1x128", "int8-row", "float16-int4-64-zeros"]
)
def test_groups_that_end_with_their_allocations(kernels, kind):
    for indptr in MALFORMED[:5]:
        kernels.run(with_indptr(kind, indptr), DENSE)
    depth = 176 if KINDS[kind].is_quantised else 168
    groups = {"indptr": [1, 4, 4, 9, 12, 150], "weight_indices": [0, 1, -1, 7, 2]}
    kernels.verify(Problem(kind, 150, 41, depth, matrices=3, **groups), DENSE)
