"""The all-reduce's results, with all ranks in this process."""

import numpy as np
import pytest

from backends import BACKENDS, DTYPES, normal
from ranks import World
from reference.all_reduce import all_reduce
from reference.norm import add_rmsnorm
from row_checks import assert_same_bits
from test_norm import assert_normalised

# NumPy on the CPU, and PyTorch on a GPU.
pytestmark = pytest.mark.parametrize(
    "backend",
    [BACKENDS[0], *(each for each in BACKENDS if each.name == "torch-gpu")],
    ids=lambda backend: backend.name,
)
each_way = pytest.mark.parametrize("shots", [1, 2], ids=["one shot", "two shots"])

# Less than a pack, odd rows, fewer packs than ranks, every lane, and several slots for each.
CASES = [
    ("float32", (1,)),
    ("bfloat16", (3, 111)),
    ("float16", (24,)),
    ("float32", (5, 3, 1030)),
    ("bfloat16", (64, 4096)),
    ("float16", (2, 1_100_001)),
]


def world_of(backend, world_size, **options):
    return World(world_size, "cuda:0" if backend.on_gpu else "cpu", **options)


def summed(world, backend, inputs):
    xs = [backend.array(x) for x in inputs]
    outs = [backend.array(np.full_like(x, np.nan)) for x in inputs]
    world.run(lambda handle: handle.sum(xs[handle.rank], out=outs[handle.rank]))
    for x, before in zip(xs, inputs, strict=True):
        assert_same_bits(backend.numpy(x), before)
    return [backend.numpy(out) for out in outs]


def normalised(world, backend, inputs, residual, weight, **options):
    arrays = [[backend.array(each) for each in (x, residual, weight)] for x in inputs]
    results = world.run(lambda handle: handle.sum_and_add_rmsnorm(*arrays[handle.rank], **options))
    for returned, passed in zip(results, arrays, strict=True):
        assert returned[0] is passed[0]
        assert returned[1] is passed[1]
    return [[backend.numpy(array) for array in pair] for pair in results]


@each_way
@pytest.mark.parametrize("world_size", range(1, 9))
def test_every_rank_gets_the_defined_bits(backend, rng, world_size, shots):
    with world_of(backend, world_size, shots=shots) as world:
        for dtype, shape in CASES:
            inputs = [normal(rng, shape, dtype) for _ in range(world_size)]
            expected = all_reduce(inputs)
            for out in summed(world, backend, inputs):
                assert_same_bits(out, expected)


def test_a_message_of_several_pieces_in_two_shots(backend, rng):
    inputs = [normal(rng, (2100, 1999), "float32") for _ in range(3)]
    with world_of(backend, 3) as world:
        for out in summed(world, backend, inputs):
            assert_same_bits(out, all_reduce(inputs))


@each_way
@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values(backend, dtype, shots):
    """No value marks data as absent, the order is the ranks', and 16 bits saturate."""
    largest = {"float16": 65504, "bfloat16": 255 * 2.0**120, "float32": np.inf}[dtype]
    columns = [[-0.0] * 3, [-0.0, 0.0, -0.0], [1, np.nan, 1], [2**15, 2.0**-14, -(2**15)], [largest] * 3]
    inputs = list(np.array(columns).T.astype(DTYPES[dtype], order="C"))
    with world_of(backend, 3, shots=shots) as world:
        for out in summed(world, backend, inputs):
            np.testing.assert_array_equal(out.astype(np.float64), [0, 0, np.nan, 0, largest])
            assert np.signbit(out[:2].astype(np.float32)).tolist() == [True, False]


@each_way
def test_each_rank_may_have_other_strides_and_sum_in_place(backend, rng, shots):
    inputs = [normal(rng, (6, 5, 64), "bfloat16") for _ in range(3)]
    places = [np.s_[:6, :5, :64], np.s_[1::2, 2:7, 8:72], np.s_[3:9, ::2, 3:67]]
    buffers = [np.full((12, 10, 80), 7, DTYPES["bfloat16"]) for _ in places]
    for buffer, place, x in zip(buffers, places, inputs, strict=True):
        buffer[place] = x
    arrays = [backend.array(buffer) for buffer in buffers]
    views = [array[place] for array, place in zip(arrays, places, strict=True)]
    with world_of(backend, 3, shots=shots) as world:
        world.run(lambda handle: handle.sum(views[handle.rank], out=views[handle.rank]))
    for array, buffer, place in zip(arrays, buffers, places, strict=True):
        buffer[place] = all_reduce(inputs)
        assert_same_bits(backend.numpy(array), buffer)


@pytest.mark.parametrize("shape", [(0, 128), (4, 0)])
def test_an_empty_array_waits_for_nobody(backend, shape):
    with world_of(backend, 2) as world:
        assert world.handles[0].sum(backend.array(np.zeros(shape, np.float32))).shape == shape
        assert [out.tolist() for out in summed(world, backend, [np.ones(1, np.float32)] * 2)] == [[2], [2]]


@each_way
@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_the_fused_norm(backend, rng, world_size, shots):
    cases = [*CASES[:5], ("bfloat16", (700, 776)), ("float16", (3, 40000))]
    with world_of(backend, world_size, shots=shots) as world:
        for dtype, shape in cases:
            residual, weight, *inputs = (
                normal(rng, size, dtype) for size in [shape, shape[-1:], *[shape] * world_size]
            )
            results = normalised(world, backend, inputs, residual, weight, eps=0.25, weight_offset=1.0)
            expected, total = add_rmsnorm(all_reduce(inputs), residual, weight, 0.25, 1.0)
            assert_normalised(results[0][0], expected, dtype)
            for x, new_residual in results:
                assert_same_bits(x, results[0][0])
                assert_same_bits(new_residual, total.astype(np.float32).astype(DTYPES[dtype]))


def test_a_rows_norm_does_not_depend_on_the_batch(backend, rng):
    """A large batch takes two shots, and on a GPU a second launch."""
    residual, *inputs = (normal(rng, (300, 5000), "float32") for _ in range(5))
    weight = normal(rng, 5000, "float32")
    with world_of(backend, 4) as world:
        whole = normalised(world, backend, inputs, residual, weight)[0][0]
        alone = normalised(world, backend, [x[77:78] for x in inputs], residual[77:78], weight)[0][0]
    assert_same_bits(alone, whole[77:78])


@each_way
@pytest.mark.sanitizer
def test_one_rank_runs_every_step(backend, rng, shots):
    """A sanitizer runs one kernel at a time, so ranks that wait for each other cannot run under it."""
    with world_of(backend, 1, shots=shots) as world:
        for shape in [(3, 111), (200, 64), (1, 40001)]:
            x, residual, weight = (normal(rng, size, "bfloat16") for size in (shape, shape, shape[-1]))
            assert_same_bits(summed(world, backend, [x])[0], x)
            [(out, _)] = normalised(world, backend, [x], residual, weight)
            assert_normalised(out, add_rmsnorm(x, residual, weight)[0], "bfloat16")
