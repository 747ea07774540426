"""linear's next_weight is only prefetched, so whatever it is, the result stays the same."""

from itertools import product

import numpy as np
import pytest

import kernrt
from backends import on
from gemm_problems import Problem, each_kernel, each_main_kind
from kernrt._gemm import overridden
from row_checks import assert_same_bits


@each_kernel
@each_main_kind
@pytest.mark.parametrize("rows", [1, 40, 128])
def test_it_changes_no_bit(kernels, kind, rows):
    backend, problem = kernels.backend, Problem(kind, rows, 136, 256)
    inputs = problem.inputs(backend)
    followers = [np.ones(shape, np.float16) for shape in [(2048, 1024), (5, 4099), (1, 1), (0, 8)]]
    with kernels.chosen():
        plain = backend.numpy(problem.call(inputs, out_dtype=problem.out_dtype))
        for follower in [*map(backend.array, followers), inputs["weight"]]:
            result = problem.call(inputs, out_dtype=problem.out_dtype, next_weight=follower)
            assert_same_bits(backend.numpy(result), plain)
    problem.check(backend, plain)


@on(framework="torch", gpu=True)
@each_main_kind
def test_every_tile_split_and_pairing_takes_it(backend, kind):
    """To prefetch, the loader first waits until all stages are released."""
    follower = backend.array(np.ones((2048, 1024), np.float16))
    for problem in (Problem(kind, 100, 520, 128), Problem(kind, 9, 520, 4096)):
        inputs = problem.inputs(backend)
        for tile, split, sharing, ctas in product(range(1, 6), (1, 3), (1, 2, 3), (0, 1)):
            with overridden(tile=tile, split=split, sharing=sharing, ctas=ctas):
                result = problem.call(inputs, out_dtype=problem.out_dtype, next_weight=follower)
            problem.check(backend, backend.numpy(result))


@pytest.mark.sanitizer
@on(views=True)
def test_it_may_be_any_view(backend):
    problem = Problem("bfloat16", 3, 136, 256)
    whole = backend.array(np.ones((512, 1023), np.int8))
    for view in (whole.T, whole[1:], whole[:, 1::2], whole[7, 3:]):
        problem.check(backend, backend.numpy(problem.call(problem.inputs(backend), next_weight=view)))
    assert (backend.numpy(whole) == 1).all()


@on(views=True)
def test_out_may_not_be_it(backend):
    x, weight, out = (backend.array(np.ones((8, 8), np.float16)) for _ in range(3))
    with pytest.raises(ValueError, match="linear: out is written, and overlaps next_weight"):
        kernrt.linear(x, weight, next_weight=out, out=out)
    assert (backend.numpy(out) == 1).all()
