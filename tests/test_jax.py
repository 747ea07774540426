"""What is particular to JAX: jit, donation, vmap, shard_map and XLA's command buffers."""

import re

import numpy as np
import pytest

import fresh_process
import kernrt
from attention_batches import Batch, moved
from backends import Backend, Jax, normal, on
from decode_step import (
    ATTENTION,
    assert_equals_eager,
    assert_same,
    assert_xla_copies_no_cache,
    fp8_step,
    fp8_step_inputs,
    step,
    step_inputs,
)

jax = pytest.importorskip("jax")
P = jax.sharding.PartitionSpec
on_jax = on(framework="jax")


def compiled_text(function, *args, **kwargs):
    return function.lower(*args, **kwargs).compile().as_text()


@on_jax
def test_a_step_compiles_once_and_copies_no_cache(backend):
    traces = []

    def counted(k_cache, v_cache, **others):
        traces.append(None)
        return step(k_cache=k_cache, v_cache=v_cache, **others)

    jitted = jax.jit(counted, donate_argnums=(0, 1))
    for kv_lens in ([5, 17, 1, 100], [128, 2, 64, 33]):
        inputs = moved(backend, step_inputs(kv_lens))
        caches = inputs.pop("k_cache").copy(), inputs.pop("v_cache").copy()
        text = compiled_text(jitted, *caches, **inputs)
        addresses = [cache.unsafe_buffer_pointer() for cache in caches]
        results = jitted(*caches, **inputs)
        assert [cache.unsafe_buffer_pointer() for cache in results[1:]] == addresses
        assert_equals_eager(backend, results, kv_lens)
    assert len(traces) == 1
    assert_xla_copies_no_cache(text)


@on_jax
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_an_undonated_cache_is_unchanged(backend, transform):
    cache, token = backend.array(np.full((4, 16, 2, 128), 7, np.float16)), np.ones((1, 2, 128), np.float16)
    append = transform(lambda k, cache, slots: kernrt.append_kv(k, k + 1, cache, cache + 0, slots))
    results = append(backend.array(token), cache, backend.array(np.array([20], np.int32)))
    for value, result in enumerate(results, 1):
        expected = np.full(cache.shape, 7)
        expected[1, 4] = value
        np.testing.assert_array_equal(backend.numpy(result), expected)
    assert (backend.numpy(cache) == 7).all()


@on_jax
def test_an_fp8_step_under_jit(backend):
    inputs = moved(backend, fp8_step_inputs(9))
    assert_same(backend, jax.jit(fp8_step)(**inputs), fp8_step(**inputs))


@on_jax
def test_an_input_made_in_the_same_jit(backend):
    def produce_and_normalise(x, weight):
        x = jax.lax.fori_loop(0, 2048, lambda _, x: x + 2.0**-10, x)
        return kernrt.rmsnorm(x.astype(np.float16), weight)

    arrays = np.zeros((64, 128), np.float32), np.ones(128, np.float16)
    assert (backend.numpy(jax.jit(produce_and_normalise)(*map(backend.array, arrays))) == 1).all()


@on_jax
def test_a_plan_is_a_pytree_that_passes_through_jit_and_scan(backend):
    batch = Batch([40, 9, 70], [1, 9, 20])
    plan = jax.jit(lambda lengths: ATTENTION.plan(**lengths, **batch.bounds()))(
        moved(backend, batch.lengths())
    )
    assert len(jax.tree.leaves(plan)) == 1

    @jax.jit
    def layers(plan, inputs):
        return jax.lax.scan(lambda plan, _: (plan, plan.run(**inputs)), plan, length=2)[1]

    for out in backend.float64(layers(plan, moved(backend, batch.inputs()))):
        batch.check(backend, out)


def mappable_ops(rng):
    """For each: the function, whether vmap needs no loop, and arguments. Those in a list are mapped."""

    def three(*shape, dtype="float16"):
        return [normal(rng, shape, dtype) for _ in range(3)]

    def counts(size):
        return [rng.permutation(16)[:size].astype(np.int32) for _ in range(3)]

    weight, lse, cache = normal(rng, 64, "float16"), three(5, 2, dtype="float32"), three(2, 8, 2, 64)
    q, k = three(5, 2, 64), three(5, 2, 64)
    decode = kernrt.Attention(num_qo_heads=2, num_kv_heads=2, head_dim=64, dtype="float16")
    return {
        "rmsnorm": (kernrt.rmsnorm, True, q, weight),
        "add_rmsnorm": (kernrt.add_rmsnorm, True, q, k[0], weight),
        "silu_and_mul": (kernrt.silu_and_mul, True, q),
        "rope": (kernrt.rope, True, q, k, counts(5)[0]),
        "merge_states": (kernrt.merge_states, True, q, lse, k[0], lse[0]),
        "merge_states of a stack": (lambda outs, lses: kernrt.merge_states(outs, lses, axis=0), True, q, lse),
        "rmsnorm over weights": (kernrt.rmsnorm, False, q[0], three(64)),
        "sample with a shared seed": (lambda logits: kernrt.sample(logits, seed=1), False, three(5, 300)),
        "sample with seeds": (lambda x, seed: kernrt.sample(x, seed=seed), False, three(5, 300), counts(5)),
        "softmax": (lambda x, k: kernrt.softmax(x, top_k=k), False, three(5, 300), counts(5)),
        "top_k": (lambda x: kernrt.top_k(x, 4), True, three(5, 300)),
        "append_kv": (kernrt.append_kv, False, q, k, cache[0], cache[1], counts(5)),
        "locate_tokens": (
            lambda lens, table: kernrt.locate_tokens(lens, table, page_size=8),
            False,
            counts(5),
            counts(10)[0].reshape(5, 2),
        ),
        "attention": (kernrt.attention, False, q, k, k[0]),
        "plan and run": (
            lambda lens, q, k: decode.plan(lens).run(q, k, k),
            False,
            counts(5),
            q,
            three(80, 2, 64),
        ),
    }


@on_jax
@pytest.mark.parametrize("name", mappable_ops(np.random.default_rng(0)))
def test_vmap_equals_a_loop(backend, rng, name):
    function, without_loop, *args = mappable_ops(rng)[name]
    mapped = jax.jit(jax.vmap(function, [0 if isinstance(arg, list) else None for arg in args]))
    stacked = [backend.array(np.array(arg)) for arg in args]
    results = [backend.numpy(result) for result in jax.tree.leaves(mapped(*stacked))]
    for at in range(3):
        expected = function(*(backend.array(arg[at] if isinstance(arg, list) else arg) for arg in args))
        assert_same(Backend(), [result[at] for result in results], jax.tree.leaves(expected))
    if without_loop:
        text = mapped.lower(*stacked).as_text()
        assert "while" not in text
        assert text.count("custom_call @kernrt") == 1


@on_jax
def test_a_scan_over_stacked_caches_keeps_their_other_slots(backend, rng):
    rows, caches = normal(rng, (2, 3, 2, 2, 64), "float16"), normal(rng, (2, 3, 4, 8, 2, 64), "float16")
    slots = np.array([9, 30], np.int32)

    def append_to_layers(*stacked):
        return jax.lax.scan(lambda _, layer: (None, kernrt.append_kv(*layer, slots)), None, stacked)[1]

    updated = jax.jit(append_to_layers)(*map(backend.array, (*rows, *caches)))
    caches[:, :, slots // 8, slots % 8] = rows
    assert_same(Backend(), [backend.numpy(cache) for cache in updated], list(caches))


@on_jax
def test_nested_vmap_over_inner_axes(backend, rng):
    x, weight = backend.array(normal(rng, (3, 64, 2), "float16")), backend.array(normal(rng, 64, "float16"))
    mapped = jax.vmap(jax.vmap(kernrt.rmsnorm, (1, None)), (0, None))
    assert_same(backend, [mapped(x, weight)], [kernrt.rmsnorm(x.swapaxes(1, 2), weight)])


def sharded(function, in_specs, out_specs, *args):
    """Run under shard_map on two CPU devices, and check that nothing moves between them."""
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("shard",))
    jitted = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs))
    args = [
        jax.device_put(arg, jax.NamedSharding(mesh, spec)) for arg, spec in zip(args, in_specs, strict=True)
    ]
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", compiled_text(jitted, *args))
    return jitted(*args)


def test_shard_map_over_rows(rng):
    x, weight = normal(rng, (8, 4096), "bfloat16"), normal(rng, 4096, "bfloat16")
    out = sharded(kernrt.rmsnorm, (P("shard"), P()), P("shard"), x, weight)
    assert_same(Backend(), [out], [kernrt.rmsnorm(x, weight)])


def test_a_result_can_be_carried_by_a_loop_in_shard_map(rng):
    def twice(x, weight):
        return jax.lax.fori_loop(0, 2, lambda _, x: kernrt.rmsnorm(x, weight), x)

    x, weight = normal(rng, (2, 64), "float32"), normal(rng, 64, "float32")
    out = sharded(twice, (P("shard"), P()), P("shard"), x, weight)
    np.testing.assert_array_equal(out, kernrt.rmsnorm(kernrt.rmsnorm(x, weight), weight))


@pytest.mark.parametrize("planned", ["outside", "inside"])
def test_shard_map_over_kv_heads(planned):
    batch, backend = Batch([40, 9, 300], [1, 9, 20]), Jax()
    shard = kernrt.Attention(num_qo_heads=4, num_kv_heads=1, head_dim=128, dtype="bfloat16", causal=True)

    def plan(lengths):
        return shard.plan(**lengths, **batch.bounds())

    def layer(given, *inputs):
        return (given if planned == "outside" else plan(given)).run(*inputs, return_lse=True)

    lengths, tokens, cache = moved(backend, batch.lengths()), P(None, "shard"), P(None, None, "shard")
    given = plan(lengths) if planned == "outside" else lengths
    results = sharded(
        layer, (P(), tokens, cache, cache, P()), (tokens, tokens), given, *batch.inputs().values()
    )
    batch.check(backend, *map(backend.float64, results))


def decode_in_command_buffers():
    @jax.jit
    def layers(kv_lens, queries, k, v, page_table):
        plan = ATTENTION.plan(kv_lens)
        return [plan.run(q, k, v, page_table) for q in queries]

    backend, kept = Jax(on_gpu=True), []
    for seed, kv_lens in enumerate([[5, 17, 1, 100], [700, 0, 64, 33], [1, 2, 900, 4]]):
        batch = Batch(kv_lens, seed=seed)
        queries = [np.roll(batch.q, layer, -1) for layer in range(8)]
        inputs = moved(backend, batch.inputs(pages=80, width=60))
        del inputs["q"]
        # Keeping every call's arrays gives the next call other addresses.
        kept.append((backend.array(batch.kv_lens), [backend.array(q) for q in queries], *inputs.values()))
        kept.append(layers(*kept[-1]))
        for batch.q, out in zip(queries, kept[-1], strict=True):
            batch.check(backend, backend.float64(out))


@on(framework="jax", gpu=True)
def test_command_buffers_from_a_cold_start(backend):
    flags = "--xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL --xla_gpu_graph_min_graph_size=1"
    fresh_process.call(decode_in_command_buffers, XLA_FLAGS=flags)


def test_bad_arguments_are_refused_while_tracing():
    x, weight = jax.ShapeDtypeStruct((3, 8), np.float16), jax.ShapeDtypeStruct((8,), np.float16)
    for function, error, message in [
        (lambda x, weight: kernrt.rmsnorm(x, weight[1:]), ValueError, "weight has shape"),
        (lambda x, weight: kernrt.rmsnorm(x.astype(int), weight), TypeError, "x has dtype int32"),
        (lambda x, weight: kernrt.rmsnorm(x, weight, weight[0]), TypeError, "eps is an array"),
        (lambda x, weight: kernrt.add_rmsnorm(x, x, weight), ValueError, "x and residual are both written"),
        (lambda x, _: kernrt.sample(x, seed=jax.random.key(0)), TypeError, "seed"),
        (lambda x, _: ATTENTION.plan(x[0].astype(int), max_kv_len=x.sum()), TypeError, "max_kv_len has type"),
    ]:
        with pytest.raises(error, match=message):
            jax.eval_shape(function, x, weight)


def test_asking_for_a_gradient_raises():
    weight = jax.numpy.ones(8)
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda x: kernrt.rmsnorm(x, weight).sum())(weight)
    # An op beside what is differentiated is no obstacle.
    assert jax.grad(lambda scale: scale * kernrt.rmsnorm(weight, weight, 0.0).sum())(1.0) == pytest.approx(8)


@on_jax
def test_numpy_arrays_serve_as_constants_only(backend):
    batch = Batch([5, 20])
    inputs = moved(backend, batch.inputs())
    out = batch.plan(backend).run(**inputs | {"page_table": batch.inputs()["page_table"]})
    batch.check(backend, backend.float64(out))
    with pytest.raises(TypeError, match="plan_run: out has type ndarray, expected a JAX array"):
        batch.plan(backend).run(**inputs, out=batch.outputs()["out"])
    with pytest.raises(TypeError, match="plan_run: plan has type ndarray, expected a JAX array"):
        batch.plan(Backend()).run(**inputs)


@on_jax
def test_64_bit_indices(backend):
    batch = Batch([5, 20])
    with jax.enable_x64():
        batch.kv_lens = batch.kv_lens.astype(np.int64)
        assert backend.array(batch.kv_lens).dtype == np.int64
        batch.check(backend, *batch.run(backend, page_table=batch.inputs()["page_table"].astype(np.int64)))
