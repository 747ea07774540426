"""The matrix products in CUDA graphs, on side streams, and behind a kernel that writes their inputs."""

import gc
from itertools import pairwise

import numpy as np
import pytest

import fresh_process
import kernrt
from gemm_problems import DENSE, MAIN_KINDS, Problem, blank, each_main_kind, on_kernels, values_of
from kernrt._gemm import overridden
from row_checks import assert_same_bits
from test_streams import PRESENT, STREAMS


def replay_each(backend, streams, problems):
    first = problems[0]
    inputs = first.inputs(backend)
    gc.collect()  # collecting earlier arrays could end the capture
    replay, result = streams.capture(lambda: first.call(inputs, out_dtype=first.out_dtype))
    for problem in problems:
        sources = problem.inputs(backend)
        for name, target in inputs.items():
            streams.copy(target, sources[name])
        replay()
        streams.synchronize()
        problem.check(backend, backend.numpy(result))


# The indptr and weight_indices of 300 rows.
GROUPS = [
    ([0, 75, 150, 225, 300], [0, 1, 2, 0]),
    ([0, 0, 299, 299, 300], [1, 2, 0, 1]),
    ([7, 8, 20, 21, 40], [2, -1, 0, 2]),
    ([0, 0, 0, 0, 0], [0, 0, 0, 0]),
]


def replay_with_other_values(name, portable):
    backend, streams = PRESENT[name], STREAMS[name]()
    for kind in MAIN_KINDS:
        with overridden(portable=portable):
            for rows in (3, 140):
                replay_each(backend, streams, [Problem(kind, rows, 72, 1056, seed=seed) for seed in range(2)])
            grouped = [
                Problem(kind, 300, 72, 160, matrices=3, indptr=indptr, weight_indices=indices, exact=True)
                for indptr, indices in GROUPS
            ]
            replay_each(backend, streams, grouped)


@on_kernels(*STREAMS)
def test_a_graph_captured_cold_serves_later_values_scales_and_groups(kernels):
    fresh_process.call(replay_with_other_values, kernels.backend.name, kernels.portable)


def writers_of(backend, rng, name, target):
    """Two calls of kernrt, which lets the next kernel start early. Each fills `target` with other values."""
    *rows, width = target.shape
    dtype = backend.numpy(target).dtype.name

    def writer(turn):
        if name == "indptr":
            bounds = backend.array(np.cumsum([0, 0, 1 + turn, 3], dtype=np.int32))
            ones = backend.array(np.ones(3, np.int32))
            return lambda: kernrt.kv_lens_from_pages(bounds, ones, page_size=1, out=target)
        if dtype == "int32":
            values = backend.array(values_of(rng, (*rows, 8 * width), "int4", True))
            return lambda: kernrt.pack_int4(values, out=target)
        if target.itemsize == 1:
            values = backend.array(values_of(rng, (*rows, width), "float16", True))
            return lambda: kernrt.quantize(values, dtype, scale=1.0, out=target)
        values = backend.array(values_of(rng, (*rows, 2 * width), dtype, False))
        return lambda: kernrt.silu_and_mul(values, out=target)

    return [writer(0), writer(1)]


@on_kernels("torch-gpu")
@each_main_kind
@pytest.mark.parametrize("form", ["few rows", "many rows", "grouped"])
def test_the_kernel_before_may_write_any_input(kernels, rng, kind, form):
    backend, streams = kernels.backend, STREAMS[kernels.backend.name]()
    indptr = [0, 2, 3] if form == "grouped" else None
    problem = Problem(kind, 200 if form == "many rows" else 3, 512, 1024, indptr=indptr, exact=True)
    inputs = problem.inputs(backend)
    writers = [
        writer
        for name, target in inputs.items()
        if target.ndim
        for writer in writers_of(backend, rng, name, target)
    ]

    def run(between):
        outs = [blank(backend, problem.out_shape, problem.out_dtype, DENSE).view for _ in writers * 2]
        streams.delay()  # so that the launches queue up
        for write, out in zip(writers * 2, outs, strict=True):
            write()
            between()
            problem.call(inputs, out=out)
        return np.stack([backend.numpy(out) for out in outs])

    with kernels.chosen():
        for write in writers:
            write()
        serial = run(streams.synchronize)
        assert all(before.tobytes() != after.tobytes() for before, after in pairwise(serial))
        assert_same_bits(run(lambda: None), serial)


@on_kernels(*STREAMS)
@pytest.mark.parametrize("rows", [3, 200])
def test_a_chain_on_a_side_stream_overwrites_what_the_kernel_before_read(kernels, rng, rows):
    backend, streams = kernels.backend, STREAMS[kernels.backend.name]()
    width, steps = 2048, 20
    x = values_of(rng, (rows, width), "bfloat16", True)
    rotation = backend.array(np.roll(np.eye(width, dtype=x.dtype), 1, axis=0))
    # Loading a kernel synchronises, so only the second round can race.
    for _ in range(2):
        start, source, target = map(backend.array, (x, np.zeros_like(x), np.zeros_like(x)))
        streams.synchronize()
        with streams.side_stream(), kernels.chosen():
            streams.delay()
            streams.copy(source, start)
            for _ in range(steps):
                source, target = kernrt.linear(source, rotation, out=target), source
        streams.synchronize()
        np.testing.assert_array_equal(backend.float64(source), np.roll(x, steps, axis=1).astype(np.float64))
