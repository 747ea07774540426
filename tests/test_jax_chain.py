"""kernrt.jax.chain: the same bits from fewer custom calls."""

import numpy as np
import pytest

import fresh_process
import kernrt
from attention_batches import moved
from backends import Backend, Jax, normal, on
from decode_step import (
    assert_equals_eager,
    assert_same,
    assert_xla_copies_no_cache,
    fp8_step,
    fp8_step_inputs,
    step,
    step_inputs,
)

jax = pytest.importorskip("jax")

from kernrt.jax import chain  # noqa: E402

P = jax.sharding.PartitionSpec
on_jax = on(framework="jax")


def custom_calls(function, *args):
    return jax.jit(function).lower(*args).as_text().count("custom_call @kernrt")


def assert_chains(backend, function, args, calls):
    assert_same(backend, *(jax.tree.leaves(jax.jit(each)(*args)) for each in (chain(function), function)))
    assert custom_calls(chain(function), *args) == calls


def rows_and_weight(backend, rng):
    return [backend.array(normal(rng, shape, "float16")) for shape in ((4, 64), 64)]


def mlp(x, weight):
    matrix = jax.numpy.outer(weight, weight)
    for _ in range(3):
        x, residual = kernrt.add_rmsnorm(kernrt.linear(x, matrix), x, weight)
        x = kernrt.rmsnorm(residual.reshape(2, 2, 64)[None], weight).squeeze(0).reshape(4, 64)
    return x


@on_jax
def test_ops_and_reshapes_become_one_call(backend, rng):
    assert_chains(backend, mlp, rows_and_weight(backend, rng), calls=1)


@on_jax
def test_only_what_needs_a_result_ends_a_chain(backend, rng):
    def function(x, weight):
        x = kernrt.rmsnorm(kernrt.rmsnorm(x, weight), weight + 1)
        x = kernrt.rmsnorm(x.T.reshape(4, 64), weight)
        return kernrt.rmsnorm(jax.lax.reshape(x, (4, 64), dimensions=(1, 0)), weight * 2)

    assert_chains(backend, function, rows_and_weight(backend, rng), calls=3)


@on_jax
def test_a_step_copies_no_cache(backend):
    jitted = jax.jit(chain(step), donate_argnames=("k_cache", "v_cache"))
    for kv_lens in ([5, 17, 1, 100], [128, 2, 64, 33]):
        inputs = {name: array.copy() for name, array in moved(backend, step_inputs(kv_lens)).items()}
        text = jitted.lower(**inputs).compile().as_text()
        addresses = [inputs[name].unsafe_buffer_pointer() for name in ("k_cache", "v_cache")]
        results = jitted(**inputs)
        assert [cache.unsafe_buffer_pointer() for cache in results[1:]] == addresses
        assert_equals_eager(backend, results, kv_lens)
    assert_xla_copies_no_cache(text)


@on_jax
def test_an_fp8_step_outside_jit(backend):
    inputs = moved(backend, fp8_step_inputs(9))
    assert_same(backend, chain(fp8_step)(**inputs), fp8_step(**inputs))


def random_program(seed):
    """Any earlier array may be read, overwritten or returned, so that old values must often survive."""

    def program(weight, *arrays):
        rng, arrays = np.random.default_rng(seed), list(arrays)
        for _ in range(14):
            recent = arrays if rng.random() < 0.3 else arrays[-3:]
            x, other = (recent[at] for at in rng.permutation(len(recent))[:2])
            match rng.integers(7):
                case 0:
                    arrays.append(kernrt.rmsnorm(x, weight))
                case 1:
                    arrays.append(kernrt.rmsnorm(x, weight, out=other))
                case 2:
                    arrays.append(kernrt.linear(x, np.eye(64, dtype=np.float16)[::-1], out=x))
                case 3 | 4:
                    arrays += kernrt.add_rmsnorm(x, other, weight)
                case 5:
                    arrays.append(x.reshape(2, 2, 64).reshape(1, 4, 64).squeeze(0))
                case 6:
                    arrays.append(x[::-1])
        return [array for array in arrays[:-1] if rng.random() < 0.2], arrays[-1]

    return program


@on_jax
@pytest.mark.parametrize("seed", range(24))
def test_random_programs_keep_their_values(backend, rng, seed):
    weight, *arrays = (normal(rng, shape, "float16") for shape in (64, (4, 64), (4, 64), (4, 64)))
    program = random_program(seed)
    expected = jax.tree.leaves(program(*map(backend.array, (weight, *arrays))))
    for donated in ((), (1, 2, 3)):
        inputs = [backend.array(array).copy() for array in (weight, *arrays)]
        # A donated array needs a result to become.
        jitted = jax.jit(chain(program), donate_argnums=donated[: len(expected)])
        assert_same(backend, jax.tree.leaves(jitted(*inputs)), expected)
        assert_same(backend, inputs[1 + len(donated) :], map(backend.array, arrays[len(donated) :]))


@on_jax
def test_an_update_is_not_seen_through_an_earlier_reshape(backend, rng):
    def function(x, weight):
        view = x.reshape(2, 2, 64)
        updated = kernrt.rmsnorm(kernrt.rmsnorm(x, weight), weight, out=x)
        return updated, kernrt.rmsnorm(view, weight)

    x, weight = rows_and_weight(backend, rng)
    assert_same(backend, jax.jit(chain(function), donate_argnums=0)(x.copy(), weight), function(x, weight))


def test_memory_does_not_grow_with_the_length():
    def scratch_bytes(length):
        def function(x, weight):
            for _ in range(length):
                x = kernrt.rmsnorm(x, weight)
            return x

        shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((256, 1024), (1024,)))
        return jax.jit(chain(function)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(40) == scratch_bytes(4) < 3 << 20


def test_an_unused_op_is_dropped(rng):
    def function(x, weight):
        kernrt.layernorm(x, weight)
        return kernrt.rmsnorm(x, weight)

    text = jax.jit(chain(function)).lower(*rows_and_weight(Jax(), rng)).as_text()
    assert "kernrt.rmsnorm" in text
    assert "kernrt.layernorm" not in text


@on_jax
def test_inside_and_outside_of_other_transforms(backend, rng):
    x, weight = rows_and_weight(backend, rng)

    def scanned(body):
        return lambda x, weight: jax.lax.scan(lambda x, _: (body(x, weight), None), x, length=2)[0]

    def mapped(body):
        return lambda x, weight: jax.vmap(body, (0, None))(jax.numpy.stack([x, -x]), weight)

    for transform in (scanned, mapped, jax.jit, chain):
        expected = transform(mlp)(x, weight)
        for function in (transform(chain(mlp)), chain(transform(mlp))):
            assert_same(backend, [jax.jit(function)(x, weight)], [expected])
    assert custom_calls(scanned(chain(mlp)), x, weight) == 1
    assert custom_calls(chain(lambda x, weight: mlp(chain(mlp)(x, weight), weight)), x, weight) == 1


@on_jax
def test_vmap_batches_each_op_as_it_would_alone(backend, rng):
    def function(x, matrix):
        return kernrt.linear(kernrt.linear(x, matrix).reshape(2, 128), matrix[:, :128]), kernrt.silu_and_mul(
            matrix
        )

    args = [backend.array(normal(rng, shape, "float16")) for shape in ((40, 1, 512), (256, 512))]
    results = (jax.vmap(jax.jit(each), (0, None), (0, None))(*args) for each in (chain(function), function))
    assert_same(backend, *results)


@on_jax
def test_reading_a_reshaped_array_before_its_update_copies_nothing(backend):
    def function(x, row):
        read = kernrt.linear(row, x.reshape(1024, 512))
        return kernrt.add_rmsnorm(kernrt.rmsnorm(x, read[0]), x, read[0])

    args = (backend.array(np.ones(shape, np.float16)) for shape in ((512, 1024), (1, 512)))
    compiled = jax.jit(chain(function), donate_argnums=0).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 19


def test_a_reshape_keeps_its_sharding(rng):
    mesh = jax.make_mesh((2,), ("shard",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])

    def function(x, weight):
        return kernrt.rmsnorm(x, weight).reshape(2, 2, 64, out_sharding=P("shard"))

    with jax.set_mesh(mesh):
        arrays = normal(rng, (4, 64), "float16"), normal(rng, 64, "float16")
        assert jax.typeof(jax.jit(chain(function))(*arrays)) == jax.typeof(jax.jit(function)(*arrays))


def test_constant_results_are_jax_arrays_as_from_jit():
    def constants():
        return jax.numpy.array([1, 2, 3]), jax.numpy.int32(0), 1.0, np.ones(2)

    results = chain(constants)()
    assert all(isinstance(result, jax.Array) for result in results)
    assert list(map(jax.typeof, results)) == list(map(jax.typeof, jax.jit(constants)()))


def test_shard_map_knows_which_results_vary(rng):
    def function(x, weight):
        weight = kernrt.rmsnorm(weight, weight)
        return kernrt.rmsnorm(x, weight), weight

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("shard",))
    arrays, specs = (normal(rng, (8, 64), "float32"), normal(rng, 64, "float32")), (P("shard"), P())
    sharded = jax.shard_map(chain(function), mesh=mesh, in_specs=specs, out_specs=specs)
    assert_same(Backend(), jax.jit(sharded)(*arrays), function(*arrays))
    assert custom_calls(sharded, *arrays) == 1
    with pytest.raises(ValueError, match="out_specs"):
        jax.shard_map(chain(function), mesh=mesh, in_specs=specs, out_specs=P())(*arrays)


@on_jax
def test_constants_options_and_effects_pass_through(backend, rng):
    x, seen = backend.array(normal(rng, (4, 64), "float16")), []

    def function(x, *, eps, name):
        jax.debug.callback(lambda: seen.append(name))
        return {name: kernrt.rmsnorm(x, np.ones(64, np.float16), eps), "given": x, "one": 1.0}

    results = jax.jit(lambda x: chain(function)(x, eps=0.5, name="out"))(x)
    jax.effects_barrier()
    assert (seen, results["one"]) == (["out"], 1)
    expected = kernrt.rmsnorm(x, np.ones(64, np.float16), 0.5)
    assert_same(backend, [results["out"], results["given"]], [expected, x])


def steps_in_command_buffers():
    backend, jitted, kept = Jax(on_gpu=True), jax.jit(chain(step)), []
    for kv_lens in ([5, 17, 1, 100], [128, 2, 64, 33], [9, 9, 70, 1]):
        # Keeping every call's arrays gives the next call other addresses.
        kept.append(moved(backend, step_inputs(kv_lens)))
        kept.append(jitted(**kept[-1]))
        assert_equals_eager(backend, kept[-1], kv_lens)


@on(framework="jax", gpu=True)
def test_command_buffers_from_a_cold_start(backend):
    flags = "--xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL --xla_gpu_graph_min_graph_size=1"
    fresh_process.call(steps_in_command_buffers, XLA_FLAGS=flags)


def test_errors_name_their_op(rng):
    x, weight = rows_and_weight(Jax(), rng)
    with pytest.raises(TypeError, match="chain: function has type int, expected a callable"):
        chain(3)
    with pytest.raises(ValueError, match="rmsnorm: weight has shape"):
        chain(lambda: kernrt.rmsnorm(mlp(x, weight), weight[1:]))()
    assert custom_calls(mlp, x, weight) == 9, "a failed trace leaves nothing behind"
    inputs = moved(Jax(), step_inputs([5, 17]))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="append_kv: slots"):
        jax.block_until_ready(jax.jit(chain(step))(**inputs | {"slots": inputs["slots"] + 5000}))


@pytest.mark.parametrize(
    "program",
    [
        [0],
        [99, 0],
        [0, 1, 9],
        [0, 1, 4, 2, 0x10801, 0],
        [0, 1, 4, 0, 0x10801, 1, 5],
        [0, 1, 4, 0, 0x10801, 7],
    ],
    ids=["cut short", "no text", "no kind", "no buffer", "too large", "no shape"],
)
def test_the_handler_refuses_a_program_that_does_not_fit(program):
    x = Jax().array(np.zeros(4, np.uint8))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="do not fit its arrays"):
        jax.ffi.ffi_call("kernrt", x)(
            x, program=np.int64(program), texts="kernrt.rmsnorm\n"
        ).block_until_ready()
