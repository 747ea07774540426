"""Users' ops on side streams and in CUDA graphs."""

import gc

import numpy as np
import pytest

import fresh_process
import user_ops
from backends import normal
from test_streams import PRESENT, STREAMS

pytestmark = pytest.mark.parametrize("backend", PRESENT.values(), ids=list(PRESENT))


def test_an_op_runs_on_the_current_stream(backend, rng):
    leaky_relu, linear_gelu = user_ops.leaky_relu(), user_ops.linear_gelu()
    gc.collect()
    streams = STREAMS[backend.name]()
    inputs = [np.abs(normal(rng, shape, "float16")) for shape in ((64, 64), (64, 64), (64,))]
    source, weight, bias = map(backend.array, inputs)
    zeros, x, out = (backend.array(np.zeros((64, 64), np.float16)) for _ in range(3))
    side = streams.side_stream()
    # Loading a kernel synchronises, so only the second round can race.
    for _ in range(2):
        streams.copy(x, zeros)
        streams.synchronize()
        with side:
            streams.delay()
            leaky_relu(source, out=x)
            linear_gelu(x, weight, bias, out=out)
        streams.synchronize()
        user_ops.check_linear_gelu(backend, out, *inputs)
        streams.copy(x, zeros)
        streams.synchronize()
        with side:
            streams.delay()
            streams.copy(x, source)
            leaky_relu(x, out=out)
        streams.synchronize()
        np.testing.assert_array_equal(backend.numpy(out), inputs[0])


def replay_with_other_values(name):
    backend, streams, rng = PRESENT[name], STREAMS[name](), np.random.default_rng(0)
    linear_gelu, running_sum = user_ops.linear_gelu(), user_ops.running_sum()

    def new_values():
        layer = [normal(rng, shape, "float16") for shape in ((33, 64), (40, 64), (40,))]
        return [*layer, normal(rng, (5, 9), "float32"), normal(rng, (5,), "float32")]

    arrays = list(map(backend.array, new_values()))
    replay, (out, sums) = streams.capture(lambda: (linear_gelu(*arrays[:3]), running_sum(*arrays[3:])))
    for _ in range(2):
        values = new_values()
        for target, source in zip(arrays, list(map(backend.array, values)), strict=True):
            streams.copy(target, source)
        replay()
        streams.synchronize()
        user_ops.check_linear_gelu(backend, out, *values[:3])
        user_ops.check_running_sum(backend, sums, values[3] / 3, values[4])


def test_a_graph_captured_cold_serves_later_values(backend):
    fresh_process.call(replay_with_other_values, backend.name)
