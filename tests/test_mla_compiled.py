"""MLA under torch.compile and jax.jit, and in a CUDA graph: made once, and right for other values."""

import numpy as np
import pytest

import fresh_process
import kernrt
from attention_batches import E4M3
from backends import BACKENDS, on
from mla_batches import LatentBatch, moved, parts
from test_attention_compiled import compile_once  # noqa: F401
from test_streams import PRESENT, STREAMS

# kv_lens and qo_lens. The second step has the shapes of the first, and other values in every array.
STEPS = [([300, 70, 9], [1, 4, 3]), ([65, 200, 130], [5, 1, 2])]
SIZES = {"pages": 12, "width": 6}

compilers = pytest.mark.parametrize(
    "backend",
    [backend for backend in BACKENDS if backend.framework in ("torch", "jax")],
    ids=lambda backend: getattr(backend, "name", "absent"),
)


def step_inputs(batch):
    """With each request's new keys taken out of the cache, for the step to append."""
    inputs, (_, _, slots) = batch.inputs(**SIZES), batch.placement(**SIZES)
    ends = np.cumsum(batch.kv_lens)
    new = np.concatenate([slots[end - count : end] for end, count in zip(ends, batch.qo_lens, strict=True)])
    cache = np.concatenate(inputs["cache"], -1) if batch.paired else inputs["cache"]
    rows = cache.reshape(-1, 576)[new].astype(np.float32) * inputs.get("kv_scale", 1)
    cache.reshape(-1, 576)[new] = np.nan
    appended = {"rows": parts(rows.astype(batch.q.dtype)), "slots": new.astype(np.int32)}
    return inputs | appended | {"cache": parts(cache) if batch.paired else cache}


def step_of(batch):
    mla, bounds = batch.attention(), batch.bounds()

    def step(cache, lengths, rows, slots, kv_scale=None, **inputs):
        cache = kernrt.append_mla(*rows, cache, slots, kv_scale=kv_scale)
        plan = mla.plan(**lengths, **bounds)
        return cache, plan.run(cache=cache, **inputs, kv_scale=kv_scale, return_lse=True)

    return step


@compilers
@pytest.mark.parametrize("fp8", [False, True], ids=["one array", "FP8 in two parts"])
def test_appending_planning_and_running(backend, compile_once, fp8):  # noqa: F811
    batches = [
        LatentBatch(*lengths, seed=seed, kv_dtype=E4M3, paired=True, kv_scale=np.float32([0.5 / (1 + seed)]))
        if fp8
        else LatentBatch(*lengths, seed=seed)
        for seed, lengths in enumerate(STEPS)
    ]
    step = compile_once(step_of(batches[0]))
    for batch in batches:
        _, results = step(lengths=moved(backend, batch.lengths()), **moved(backend, step_inputs(batch)))
        batch.check(backend, *map(backend.float64, results))


@compilers
def test_a_plan_is_an_argument(backend, compile_once):  # noqa: F811
    run = compile_once(lambda plan, inputs: plan.run(**inputs))
    for seed, lengths in enumerate(STEPS):
        batch = LatentBatch(*lengths, seed=seed)
        batch.check(backend, backend.float64(run(batch.plan(backend), moved(backend, batch.inputs(**SIZES)))))


@on(framework="jax")
@pytest.mark.parametrize("paired", [False, True])
def test_jax_updates_a_donated_cache_in_place_and_leaves_another_alone(backend, paired):
    import jax

    batch = LatentBatch(*STEPS[0], paired=paired)
    step, lengths = step_of(batch), moved(backend, batch.lengths())
    inputs = moved(backend, step_inputs(batch))
    # JAX cannot donate what may be NumPy's memory.
    cache = jax.tree.map(lambda part: part.copy(), inputs.pop("cache"))
    before = list(map(backend.float64, jax.tree.leaves(cache)))
    jax.block_until_ready(jax.jit(step)(cache, lengths, **inputs))
    for part, expected in zip(jax.tree.leaves(cache), before, strict=True):
        np.testing.assert_array_equal(backend.float64(part), expected)
    cache = jax.tree.map(lambda part: part.copy(), cache)
    addresses = [part.unsafe_buffer_pointer() for part in jax.tree.leaves(cache)]
    cache, results = jax.jit(step, donate_argnums=0)(cache, lengths, **inputs)
    assert [part.unsafe_buffer_pointer() for part in jax.tree.leaves(cache)] == addresses
    batch.check(backend, *map(backend.float64, results))


def replay_with_other_lengths(name):
    backend, streams, sizes = PRESENT[name], STREAMS[name](), {"pages": 60, "width": 40}
    ragged = [([128] * 4, [8] * 4), ([1, 17, 400, 2100], [1, 1, 1, 29]), ([0, 700, 5, 40], [2, 1, 5, 0])]
    decode = [([1] * 4, None), ([2100, 0, 17, 300], None)]
    fp8 = {"kv_dtype": E4M3, "batch_invariant": True}
    for steps, options, portable in [(ragged, {}, 0), (ragged, {}, 1), (decode, {}, 0), (decode, fp8, 0)]:
        batches = [
            LatentBatch(
                kv_lens, qo_lens, heads=8, padding=32 - sum(qo_lens) if qo_lens else 0,
                kv_scale=np.float32([0.5 + step / 4]), **options,
            )
            for step, (kv_lens, qo_lens) in enumerate(steps)
        ]  # fmt: skip
        replay_each(backend, streams, batches, sizes, portable)


def replay_each(backend, streams, batches, sizes, portable):
    mla, bounds = batches[0].attention(portable=portable), batches[0].bounds()
    lengths, inputs = moved(backend, batches[0].lengths()), moved(backend, batches[0].inputs(**sizes))
    replay, results = streams.capture(lambda: mla.plan(**lengths, **bounds).run(**inputs, return_lse=True))
    for batch in batches:
        sources = moved(backend, batch.lengths() | batch.inputs(**sizes))
        for name, target in (lengths | inputs).items():
            streams.copy(target, sources[name])
        replay()
        streams.synchronize()
        batch.check(backend, *map(backend.float64, results))


@pytest.mark.parametrize("name", PRESENT)
def test_a_graph_captured_cold_serves_later_lengths_and_scales(name):
    fresh_process.call(replay_with_other_lengths, name)
