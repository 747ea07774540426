"""Users' ops under torch.compile and JAX's transformations."""

import numpy as np
import pytest

import fresh_process
import kernrt
import user_ops
from backends import normal, on


def layer_inputs(rng, rows):
    return [normal(rng, shape, "bfloat16") for shape in ((rows, 64), (40, 64), (40,))]


def sum_inputs(rng, *rows):
    return normal(rng, (*rows, 9), "float32"), normal(rng, rows, "float32")


@on(framework="torch")
def test_torch_compiles_once_for_all_sizes(backend, rng):
    import torch

    linear_gelu, running_sum = user_ops.linear_gelu(), user_ops.running_sum()

    @torch.compile(fullgraph=True, dynamic=True)
    def step(x, weight, bias, terms, carry):
        return linear_gelu(x, weight, bias), running_sum(2 * terms, carry, power=2, direction="forward")

    for rows, stance in ((5, "default"), (12, "fail_on_recompile")):
        layer, (terms, start) = layer_inputs(rng, rows), sum_inputs(rng, rows + 1)
        carry = backend.array(start)
        with torch.compiler.set_stance(stance):
            out, sums = step(*map(backend.array, (*layer, terms)), carry)
        user_ops.check_linear_gelu(backend, out, *layer)
        user_ops.check_running_sum(backend, (carry, *sums[1:]), (2 * terms) ** 2 / 3, start)


@on(framework="torch")
def test_torch_compiles_the_function_itself(backend, rng):
    import torch

    x = normal(rng, (3, 8), "float16")
    out = torch.compile(user_ops.leaky_relu(), fullgraph=True, backend="aot_eager")(
        backend.array(x), slope=0.5
    )
    user_ops.check_leaky_relu(backend, out, x, 0.5)


def compile_ops_loaded_before_and_after_the_adapter():
    import torch

    for value in (1, 2):
        fill = kernrt.jit(user_ops.fill_source(value), None)
        print(torch.compile(fill, fullgraph=True, backend="aot_eager")(torch.zeros(1)).item())


@on(framework="torch", gpu=False)
def test_two_versions_of_an_op_are_both_registered(backend):
    printed = fresh_process.call(compile_ops_loaded_before_and_after_the_adapter, KERNRT_CUDA_ARCHS="none")
    assert printed.split() == ["1.0", "2.0"]


@on(framework="jax")
def test_jax_jit(backend, rng):
    import jax

    layer, (terms, start) = layer_inputs(rng, 5), sum_inputs(rng, 4)
    user_ops.check_linear_gelu(backend, jax.jit(user_ops.linear_gelu())(*map(backend.array, layer)), *layer)
    running_sum = jax.jit(user_ops.running_sum(), static_argnames="power", donate_argnames="carry")
    results = running_sum(backend.array(terms), backend.array(start), power=2)
    user_ops.check_running_sum(backend, results, terms**2 / 3, start)


@on(framework="jax")
def test_vmap_makes_one_call_of_a_rowwise_op(backend, rng):
    import jax

    terms, start = sum_inputs(rng, 3, 4)
    mapped, arrays = jax.vmap(user_ops.running_sum()), (backend.array(terms), backend.array(start))
    user_ops.check_running_sum(backend, mapped(*arrays), terms / 3, start)
    assert "while" not in jax.jit(mapped).lower(*arrays).as_text()


@on(framework="jax")
def test_vmap_loops_over_any_other_op(backend, rng):
    import jax

    x, weight, bias = layer_inputs(rng, 6)
    x = x.reshape(2, 3, 64)
    out = jax.vmap(user_ops.linear_gelu(), in_axes=(0, None, None))(*map(backend.array, (x, weight, bias)))
    user_ops.check_linear_gelu(backend, out, x, weight, bias)


@on(framework="jax")
def test_jax_refuses_bad_arguments_while_it_traces(backend):
    import jax

    with pytest.raises(TypeError, match=r"^leaky_relu: x has dtype int32"):
        jax.jit(user_ops.leaky_relu()).lower(backend.array(np.ones(3, np.int32)))
    convert = user_ops.feature("convert", user_ops.like_x)
    with pytest.raises(ValueError, match=r"^convert: dtype is 'a\\nb', expected one line"):
        convert(backend.array(np.ones(3, np.float32)), "a\nb")
