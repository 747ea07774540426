"""linear and grouped_linear on views: transposed, misaligned, broadcast, reversed and far apart."""

import numpy as np
import pytest

from gemm_problems import (
    DENSE,
    MAIN_KINDS,
    PADDED,
    Layout,
    Problem,
    blank,
    broadcast,
    each_kernel,
    each_main_kind,
    on_kernels,
    with_negative_strides,
)
from row_checks import huge_zeros


def each_form(kind):
    return [
        Problem(kind, 5, 72, 272, exact=True),
        Problem(kind, 150, 139, 200, exact=True),
        Problem(kind, (3, 20), 136, 144, matrices=3, exact=True),
        Problem(kind, 170, 136, 144, indptr=[2, 9, 9, 165], exact=True),
    ]


@each_kernel
@each_main_kind
@pytest.mark.parametrize(
    "layout",
    [Layout(transposed=True), Layout(shift=1), Layout(skew=1), Layout(shift=2, skew=4, transposed=True)],
    ids=["transposed", "shifted", "skewed", "all"],
)
def test_transposed_and_misaligned_arrays(kernels, kind, layout):
    for problem in each_form(kind):
        kernels.verify(problem, layout)


@each_kernel
@pytest.mark.parametrize("kind", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["x", "weight", "out"])
def test_one_misaligned_array(kernels, kind, name):
    backend, odd = kernels.backend, Layout(shift=1, skew=1)
    for problem in each_form(kind):
        inputs = problem.inputs(backend, PADDED)
        inputs |= {key: view for key, view in problem.inputs(backend, odd).items() if key == name}
        out = blank(backend, problem.out_shape, kind, odd if name == "out" else PADDED)
        with kernels.chosen():
            problem.call(inputs, out=out.view)
        problem.check(backend, out.read())


@with_negative_strides
@each_main_kind
def test_negative_strides(kernels, kind):
    for problem in each_form(kind):
        kernels.verify(problem, Layout(backwards=True))
        kernels.verify(problem, Layout(backwards=True, transposed=True))


@on_kernels("numpy-cpu", "torch-gpu")
@each_main_kind
def test_strides_of_zero(kernels, kind):
    backend = kernels.backend
    for names, axis in [(["x", "x_scale"], 0), (["x"], 1), (["weight", "bias"], 0), (["weight", "bias"], 1)]:
        problem = Problem(kind, (3, 20), 40, 160, matrices=3, exact=True)
        inputs = problem.inputs(backend)
        for name in set(names) & set(inputs):
            first = backend.numpy(inputs[name]).take([0], axis)
            inputs[name] = broadcast(backend, first, tuple(inputs[name].shape))
            problem.arrays[name][...] = problem.arrays[name].take([0], axis)
        with kernels.chosen():
            problem.check(backend, backend.numpy(problem.call(inputs, out_dtype=problem.out_dtype)), names)


@each_kernel
@each_main_kind
@pytest.mark.parametrize("layout", [DENSE, PADDED], ids=["merging", "separate"])
def test_leading_axes(kernels, kind, layout):
    for rows in [(), (4, 5), (5, 1), (2, 130), (2, 3, 7), (3, 1, 2, 1), (2, 3, 2, 2, 3)]:
        kernels.verify(Problem(kind, rows, 24, 160, exact=True), layout)
    for rows in [(2, 3, 5), (4, 3, 1), (2, 2, 3, 4)]:
        kernels.verify(Problem(kind, rows, 24, 160, matrices=3, exact=True), layout)


@each_kernel
def test_leading_axes_that_merge_in_some_arrays_only(kernels):
    backend, problem = kernels.backend, Problem("int8-row", (2, 3, 5), 24, 48, exact=True)
    for name in ("x", "x_scale", "out"):
        inputs = problem.inputs(backend)
        inputs |= {key: view for key, view in problem.inputs(backend, PADDED).items() if key == name}
        out = blank(backend, problem.out_shape, problem.out_dtype, PADDED if name == "out" else DENSE)
        with kernels.chosen():
            problem.call(inputs, out=out.view)
        problem.check(backend, out.read(), name)


def spread_out(backend, array):
    """A copy whose last index of the first axis lies beyond 2^31 elements and 2^32 bytes."""
    reach = max(2**31, 2**32 // array.itemsize)
    stride = (reach // (len(array) - 1) // 16 + 1) * 16
    memory = huge_zeros(backend, (reach * array.itemsize // 2 + 2**20,)).view(array.dtype)
    return memory.as_strided(array.shape, (stride, *array.stride()[1:])).copy_(array)


@on_kernels("torch-cpu", "torch-gpu")
@each_main_kind
def test_offsets_beyond_32_bits(kernels, kind):
    backend = kernels.backend
    for problem in [
        Problem(kind, 5, 40, 160, exact=True),
        Problem(kind, 150, 136, 160, exact=True),
        Problem(kind, (3, 5), 40, 160, matrices=3, exact=True),
        Problem(kind, 40, 40, 160, indptr=[0, 9, 20, 38], exact=True),
    ]:
        for name in ("x", "weight", "out", "x_scale", "weight_scale"):
            arguments = problem.inputs(backend)
            arguments["out"] = blank(backend, problem.out_shape, problem.out_dtype, DENSE).view
            if name in arguments and arguments[name].shape[:1] > (1,):
                arguments[name] = spread_out(backend, arguments[name])
                with kernels.chosen():
                    problem.check(backend, backend.numpy(problem.call(arguments)), name)


@on_kernels("torch-gpu")
@pytest.mark.parametrize("kind", [kind for kind in MAIN_KINDS if "128x128" not in kind])
@pytest.mark.parametrize("is_grouped", [False, True], ids=["plain", "grouped"])
def test_more_than_2_to_the_31_elements(kernels, kind, is_grouped):
    """A few rows repeat until both x and the result have that many."""
    import torch

    backend, period, repeats = kernels.backend, 1021, 16500
    problem = Problem(kind, period, 128, 128, matrices=1 if is_grouped else None, exact=True)
    inputs = problem.inputs(backend)
    for name in ("x", "x_scale"):
        if name in inputs and inputs[name].ndim == 2:
            inputs[name] = inputs[name].view(torch.uint8).repeat(repeats, 1).view(inputs[name].dtype)
    if is_grouped:
        inputs["indptr"] = backend.array(np.array([0, period * repeats - 7, period * repeats]))
        inputs["weight_indices"] = backend.array(np.array([0, 0]))
    with kernels.chosen():
        result = problem.call(inputs, out_dtype=problem.out_dtype).view(repeats, period, 128)
    assert torch.equal(result[1:], result[:-1])
    problem.part(slice(None), 0 if is_grouped else None).check(backend, backend.numpy(result[-1]))
