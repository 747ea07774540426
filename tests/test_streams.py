"""Streams and CUDA graphs, in the frameworks that expose them: PyTorch and CuPy."""

import gc
import importlib

import numpy as np
import pytest

import fresh_process
import kernrt
from attention_batches import E4M3, Batch, moved
from backends import BACKENDS, normal
from decode_step import assert_same, fp8_step, fp8_step_inputs

DELAY_CYCLES = 200_000_000  # about 100 ms


class TorchStreams:
    def __init__(self):
        self.torch = importlib.import_module("torch")

    def side_stream(self):
        """A context that makes a new non-blocking stream current, and that can be entered again."""
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def delay(self):
        self.torch.cuda._sleep(DELAY_CYCLES)

    def copy(self, target, source):
        target.copy_(source)

    def synchronize(self):
        self.torch.cuda.synchronize()

    def capture(self, function):
        """Return what replays the function on the current stream, and the function's result."""
        graph = self.torch.cuda.CUDAGraph()
        # Other frameworks in this process have threads that call CUDA.
        with self.torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = function()
        return graph.replay, result


class CuPyStreams:
    def __init__(self):
        self.cupy = importlib.import_module("cupy")
        # What a capture allocates must stay the graph's own.
        self.graph_memory = self.cupy.cuda.MemoryPool()

    def side_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def delay(self):
        loop = f"for (long long end = clock64() + {DELAY_CYCLES}; clock64() < end;) {{}}"
        self.cupy.RawKernel(f'extern "C" __global__ void spin() {{ {loop} }}', "spin")((1,), (1,), ())

    def copy(self, target, source):
        target.data.copy_from_device_async(source.data, source.nbytes, self.cupy.cuda.get_current_stream())

    def synchronize(self):
        self.cupy.cuda.runtime.deviceSynchronize()

    def capture(self, function):
        self.synchronize()
        stream = self.side_stream()
        with stream, self.cupy.cuda.using_allocator(self.graph_memory.malloc):
            stream.begin_capture()
            result = function()
            graph = stream.end_capture()
        return graph.launch, result


STREAMS = {"torch-gpu": TorchStreams, "cupy-gpu": CuPyStreams}
PRESENT = {backend.name: backend for backend in BACKENDS if backend.name in STREAMS}
pytestmark = pytest.mark.parametrize("backend", PRESENT.values(), ids=list(PRESENT))


@pytest.fixture
def streams(backend):
    # Collecting an earlier test's arrays can synchronise, which would hide a race or end a capture.
    gc.collect()
    return STREAMS[backend.name]()


def test_an_op_runs_on_the_current_stream(backend, streams):
    zeros, twos, x, out = (backend.array(np.full((64, 128), fill, np.float16)) for fill in (0, 2, 0, np.nan))
    weight, side = backend.array(np.ones(128, np.float16)), streams.side_stream()
    # Loading a kernel synchronises, so only the second round can race.
    for _ in range(2):
        streams.copy(x, zeros)
        streams.synchronize()
        with side:
            streams.delay()
            streams.copy(x, twos)
            kernrt.rmsnorm(x, weight, out=out)
        streams.synchronize()
        assert (backend.numpy(out) == 1).all()


def test_planning_again_while_the_gpu_is_behind(backend, streams):
    batch, side = Batch([17]).ramp(), streams.side_stream()
    lengths = [backend.array(np.array([length], np.int32)) for length in (5, 17)]
    plan, inputs = batch.plan(backend), moved(backend, batch.inputs())
    for _ in range(2):
        outs = [backend.array(batch.outputs()["out"]) for _ in lengths]
        streams.synchronize()
        with side:
            streams.delay()
            for kv_lens, out in zip(lengths, outs, strict=True):
                batch.attention().plan(kv_lens, out=plan).run(**inputs, out=out)
        streams.synchronize()
        assert [np.unique(backend.float64(out)).tolist() for out in outs] == [[3], [9]]


def assert_two_streams_equal_one(backend, streams, rounds, empty, call):
    """`call(which, turn, out)` writes one result, of the shape and dtype of `empty`."""
    serial, parallel = ([backend.array(np.stack([empty] * rounds)) for _ in range(2)] for _ in range(2))
    for which in range(2):
        for turn in range(rounds):
            call(which, turn, serial[which][turn])
    streams.synchronize()
    sides = [streams.side_stream(), streams.side_stream()]
    for turn in range(rounds):
        for which, side in enumerate(sides):
            with side:
                if turn == 0:
                    streams.delay()
                call(which, turn, parallel[which][turn])
    streams.synchronize()
    for got, expected in zip(parallel, serial, strict=True):
        assert (backend.float64(expected) != empty.astype(np.float64)).any()
        np.testing.assert_array_equal(backend.float64(got), backend.float64(expected))


def test_two_streams_sample_at_once(backend, streams, rng):
    logits = [backend.array(normal(rng, (8, 152064), "float32")) for _ in range(2)]

    def call(which, turn, out):
        kernrt.sample(logits[which], seed=which, offset=turn, top_k=50, out=out)

    assert_two_streams_equal_one(backend, streams, 1000, np.full(8, -2, np.int32), call)


def test_two_streams_run_one_plan_at_once(backend, streams):
    batches = [Batch([2000, 1200], [1, 9], heads=(4, 1), seed=seed) for seed in range(2)]
    plan, inputs = batches[0].plan(backend), [moved(backend, batch.inputs()) for batch in batches]

    def call(which, _, out):
        plan.run(**inputs[which], out=out)

    assert_two_streams_equal_one(backend, streams, 100, batches[0].outputs(fill=7)["out"], call)


@pytest.mark.parametrize("tokens", [1, 48, 100])
def test_kernels_that_start_early_still_follow_all_before_them(backend, streams, rng, tokens):
    """Behind a long product, several small kernels are on the GPU at once."""
    slow, fast = (normal(rng, (1024, depth), "bfloat16") for depth in (32768, 1024))
    slow, weight = backend.array(slow), backend.array(normal(rng, 1024, "bfloat16"))
    fast, fast_scale = kernrt.quantize(backend.array(fast), E4M3)
    x, *inputs = (backend.array(normal(rng, (tokens, 32768), "bfloat16")) for _ in range(4))
    positions = backend.array(np.arange(tokens, dtype=np.int32))
    caches = [backend.array(normal(rng, (7, 16, 2, 128), "bfloat16")) for _ in "kv"]

    def layer(x, pause=lambda: None):
        for op in (
            lambda x: kernrt.linear(x, slow),
            lambda x: kernrt.rmsnorm(x, weight).reshape(tokens, 8, 128),
            lambda x: kernrt.rope_and_append(x, None, None, positions, *caches, positions)[0],
            lambda x: kernrt.quantize(x.reshape(tokens, 512), E4M3),
            lambda x: kernrt.linear(x[0], fast[:, :512], x_scale=x[1], weight_scale=fast_scale),
        ):
            x = op(x)
            pause()
        return x

    expected = [backend.float64(layer(each, streams.synchronize)) for each in inputs]
    replay, out = streams.capture(lambda: layer(x))
    for turn in range(12):
        streams.copy(x, inputs[turn % 3])
        replay()
        streams.synchronize()
        np.testing.assert_array_equal(backend.float64(out), expected[turn % 3])


def replay_with_other_lengths(name):
    backend, streams = PRESENT[name], STREAMS[name]()
    prefill = [([128] * 4, [32] * 4), ([1, 17, 900, 9000], [1, 1, 1, 125]), ([0, 3000, 5, 40], [2, 1, 5, 0])]
    decode = [([1] * 4, None), ([9000, 0, 17, 300], None)]
    for steps in (prefill, decode):
        batches = [
            Batch(kv_lens, qo_lens, heads=(4, 1), padding=128 - sum(qo_lens) if qo_lens else 0)
            for kv_lens, qo_lens in steps
        ]
        replay_each(backend, streams, batches)


def replay_each(backend, streams, batches):
    first, sizes = batches[0], {"pages": 640, "width": 570}
    attention, bounds = first.attention(), first.bounds()
    lengths, inputs = moved(backend, first.lengths()), moved(backend, first.inputs(**sizes))
    replay, results = streams.capture(
        lambda: attention.plan(**lengths, **bounds).run(**inputs, return_lse=True)
    )
    for batch in batches:
        sources = moved(backend, batch.lengths() | batch.inputs(**sizes))
        for name, target in (lengths | inputs).items():
            if not isinstance(target, int):
                streams.copy(target, sources[name])
        replay()
        streams.synchronize()
        batch.check(backend, *map(backend.float64, results))


def test_a_graph_captured_cold_serves_later_lengths(backend):
    fresh_process.call(replay_with_other_lengths, backend.name)


# kv_lens and qo_lens, with 48 rows of q
STEPS = [([128] * 4, [12] * 4), ([700, 3000, 900, 650], [1, 1, 1, 45]), ([300, 260, 0, 40], [2, 1, 5, 0])]
PREFIXES = [
    ([[0, 4, 4], [0, 2, 4]], [[0, 0], [0, 0]]),
    ([[0, 4, 4], [0, 3, 4]], [[512, 0], [690, 512]]),
    ([[0, 2, 4], [0, 1, 4]], [[250, 0], [0, 0]]),
]


def replay_with_other_options(name):
    def batches(**options):
        for seed, (kv_lens, qo_lens) in enumerate(STEPS):
            batch = Batch(kv_lens, qo_lens, padding=48 - sum(qo_lens), seed=seed, **options)
            yield batch.with_scales("one", "heads", "heads").with_sinks()

    for steps in (
        [batch.with_prefixes(*each) for batch, each in zip(batches(kv_dtype=E4M3), PREFIXES, strict=True)],
        [batch.with_blocks((8, 32), capacity=(12, 400)) for batch in batches()],
        [batch.with_mask(13, True).with_slopes() for batch in batches(window_left=200, alibi=True)],
        list(batches(dtype=E4M3)),
        list(batches(batch_invariant=True)),
    ):
        replay_each(PRESENT[name], STREAMS[name](), steps)


def test_a_graph_serves_later_prefixes_patterns_masks_and_scales(backend):
    fresh_process.call(replay_with_other_options, backend.name)


def test_a_graph_draws_new_tokens_as_its_offset_advances(backend, streams):
    logits, offset = backend.array(np.zeros((1, 50000), np.float32)), backend.array(np.zeros(1, np.int64))
    replay, token = streams.capture(lambda: kernrt.sample(logits, seed=7, offset=offset))
    replayed = []
    for _ in range(100):
        replay()
        replayed.append(backend.numpy(token).item())
        offset += 1
    assert replayed == [backend.numpy(kernrt.sample(logits, seed=7, offset=at)).item() for at in range(100)]
    assert len(set(replayed)) > 90


def test_a_graph_follows_later_page_tables_and_scales(backend, streams):
    inputs = moved(backend, fp8_step_inputs(9))
    replay, results = streams.capture(lambda: fp8_step(**inputs))
    for seed in (1, 2):
        sources = moved(backend, fp8_step_inputs(9, seed))
        for name, target in inputs.items():
            streams.copy(target, sources[name])
        replay()
        streams.synchronize()
        assert_same(backend, results, fp8_step(**sources))
