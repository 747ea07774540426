"""The layer of experts and its parts under torch.compile and jax.jit, and in CUDA graphs."""

import gc
from functools import partial

import numpy as np
import pytest

import fresh_process
import kernrt
from backends import BACKENDS, on
from moe_layers import Layer, each_main_kind, each_path, moved
from row_checks import assert_same_bits
from test_gemm_compiled import compiled
from test_streams import PRESENT, STREAMS

_COMPILING = [backend for backend in BACKENDS if backend.framework in ("torch", "jax")]
with_compilers = pytest.mark.parametrize(
    "backend", _COMPILING, ids=lambda backend: getattr(backend, "name", "absent")
)


def whole_layer(options, arrays):
    return kernrt.moe(**arrays, **options)


def there_and_back(x, ids, weights):
    indptr, order, positions, block_experts = kernrt.moe_sort(ids, 5, block=4)
    rows = kernrt.moe_permute(x, order, ids.shape[1])
    return indptr, order, positions, block_experts, kernrt.moe_combine(rows, positions, weights)


def tokens_of(backend, layer):
    return [backend.array(layer.arrays[name]) for name in ("x", "expert_ids", "expert_weights")]


def assert_all_same(backend, actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_same_bits(backend.numpy(one), backend.numpy(other))


@with_compilers
@each_main_kind
def test_the_layer_compiles_once_for_any_number_of_tokens(backend, kind):
    layers = [Layer(kind, tokens, bias="float32", seed=tokens) for tokens in (7, 11)]
    function = compiled(backend, partial(whole_layer, layers[0].options))
    for layer in layers:
        layer.check(backend, backend.numpy(function(moved(backend, layer.arrays))))


@with_compilers
def test_the_parts_compile_once_for_any_number_of_tokens(backend):
    function = compiled(backend, there_and_back)
    for tokens in (7, 11):
        arguments = tokens_of(backend, Layer("float16", tokens, seed=tokens))
        assert_all_same(backend, function(*arguments), there_and_back(*arguments))


@on(framework="jax")
def test_vmap_over_the_tokens(backend):
    import jax

    members = [Layer("float16", 4) for _ in range(3)]
    for seed, member in enumerate(members):
        member.arrays |= {name: Layer("float16", 4, seed=seed).arrays[name] for name in ("x", "expert_ids")}
    shared = moved(backend, members[0].arrays)
    stacked = {
        name: backend.array(np.stack([each.arrays[name] for each in members])) for name in ("x", "expert_ids")
    }
    results = jax.vmap(lambda mapped: kernrt.moe(**shared | mapped))(stacked)
    for member, result in zip(members, backend.numpy(results), strict=True):
        member.check(backend, result)


def replay_with_other_ids(name):
    backend, streams = PRESENT[name], STREAMS[name]()
    for kind, tokens in [("bfloat16", 1), ("bfloat16", 64), ("bfloat16-fp8", 64), ("bfloat16", 2800)]:
        layers = [Layer(kind, tokens, hidden=128, seed=seed) for seed in range(2)]
        layers[1].arrays["expert_ids"][tokens // 2 + 1 :] = -1
        sources = [moved(backend, layer.arrays) for layer in layers]
        inputs = moved(backend, layers[0].arrays)
        routed = [inputs[name] for name in ("x", "expert_ids", "expert_weights")]

        def step(arrays=inputs, options=layers[0].options, routed=routed):
            return whole_layer(options, arrays), *there_and_back(*routed)

        for path in each_path(backend):
            with path:
                gc.collect()  # collecting earlier arrays could end the capture
                replay, results = streams.capture(step)
                for source in sources:
                    for argument, target in inputs.items():
                        streams.copy(target, source[argument])
                    replay()
                    streams.synchronize()
                    assert_all_same(backend, results, step())
        layers[1].check(backend, backend.numpy(results[0]))


@pytest.mark.parametrize("name", PRESENT)
def test_a_graph_captured_cold_serves_later_ids(name):
    fresh_process.call(replay_with_other_ids, name)


@on(framework="torch", gpu=True)
@each_main_kind
@pytest.mark.parametrize("tokens", [2, 64, 600])
def test_layers_may_follow_each_other_closely(backend, kind, tokens):
    """In a graph each launch starts under the one before, which here writes its x, its ids or its scratch."""
    streams = STREAMS[backend.name]()
    layers = [
        Layer(kind, tokens, signed=True, seed=seed, activation="clamped_swiglu", limit=1.0)
        for seed in range(4)
    ]
    arguments = [moved(backend, layer.arrays | layer.options) for layer in layers]
    every_token = backend.array(np.arange(tokens, dtype=np.int32))
    x, ids = arguments[0]["x"], backend.array(layers[0].arrays["expert_ids"])

    def model(between):
        hidden = x
        for each in arguments:
            kernrt.moe_permute(each["expert_ids"], every_token, 1, out=ids)
            between()
            hidden = kernrt.moe(**each | {"x": hidden, "expert_ids": ids})
            hidden = kernrt.moe(**each | {"x": hidden}, out=hidden)
            between()
        return hidden

    for path in each_path(backend):
        with path:
            expected = backend.numpy(model(streams.synchronize))
            gc.collect()
            replay, result = streams.capture(lambda: model(lambda: None))
        replay()
        assert_same_bits(backend.numpy(result), expected)
