"""The matrix products under torch.compile, jax.jit and jax.vmap."""

from functools import partial

import numpy as np
import pytest

import kernrt
from backends import on
from gemm_problems import Problem, assert_stored, values_of
from reference import gemm as reference

each_family = pytest.mark.parametrize(
    "kind", ["bfloat16", "e4m3-e4m3-number", "e4m3-e4m3-1x128", "int8-row", "float16-int4-32-zeros"]
)


def compiled(backend, function):
    if backend.framework == "jax":
        import jax

        return jax.jit(function)
    import torch

    torch.compiler.reset()
    once = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    return torch._dynamo.config.patch(error_on_recompile=True)(lambda *arguments: once(*arguments))


def check_compiled_linear(backend, kind):
    for is_grouped in (False, True):
        problems = [
            Problem(kind, rows, 136, 160, indptr=[1, 4, 4, rows - 1] if is_grouped else None, seed=rows)
            for rows in (7, 11)
        ]
        numbers = {name: value for name, value in problems[0].arrays.items() if isinstance(value, float)}
        function = compiled(backend, partial(call_with, problems[0].kind.block, numbers))
        for problem in problems:
            arrays = {name: value for name, value in problem.inputs(backend).items() if name not in numbers}
            problem.check(backend, backend.numpy(function(arrays)))


def call_with(block, numbers, arrays):
    rest = {name: array for name, array in arrays.items() if name not in ("x", "weight")}
    op = kernrt.grouped_linear if "indptr" in rest else kernrt.linear
    return op(arrays["x"], arrays["weight"], **rest, **numbers, block=block)


def update(a, b, c):
    product = kernrt.gemm(a, b, transpose_b=True, out_dtype="float32")
    return product, kernrt.gemm(a, b, c, alpha=0.5, beta=2.0, transpose_b=True, out=c)


def check_compiled_gemm(backend, rng):
    function = compiled(backend, update)
    for rows in (7, 11):
        a, b, c = (values_of(rng, shape, "float16", True) for shape in [(3, rows, 24), (9, 24), (3, rows, 9)])
        product, updated = map(backend.numpy, function(*map(backend.array, (a, b, c))))
        assert_stored(product, reference.gemm(a, b.T), None, "the product")
        assert_stored(updated, reference.gemm(a, b.T, c, 0.5, 2.0), None, "the update")


@on(framework="torch")
@each_family
def test_linear_under_torch_compile(backend, kind):
    check_compiled_linear(backend, kind)


@on(framework="jax")
@each_family
def test_linear_under_jit(backend, kind):
    check_compiled_linear(backend, kind)


@on(framework="torch")
def test_gemm_under_torch_compile(backend, rng):
    check_compiled_gemm(backend, rng)


@on(framework="jax")
def test_gemm_under_jit(backend, rng):
    check_compiled_gemm(backend, rng)


@on(framework="jax")
@pytest.mark.parametrize("kind", ["bfloat16", "int8-tensor", "int8-row", "e4m3-e4m3-128x128"])
@pytest.mark.parametrize(("rows", "matrices"), [((), None), ((130,), None), ((3, 3), 3)], ids=str)
def test_vmap_over_x_is_one_call(backend, kind, rows, matrices):
    import jax

    make = partial(Problem, kind, rows, 24, 144, matrices=matrices, exact=True)
    for names in [["x"]] if kind == "bfloat16" else [["x"], ["x", "x_scale"], ["x_scale"]]:
        # As many as the matrices, so that mistaking one axis for the other would not be refused.
        members = [make() for _ in range(3)]
        for seed, member in enumerate(members):
            member.arrays |= {name: make(seed=seed).arrays[name] for name in names}
        stacked = {
            name: backend.array(np.stack([member.arrays[name] for member in members])) for name in names
        }
        shared = {name: array for name, array in members[0].inputs(backend).items() if name not in names}
        function = jax.vmap(lambda mapped, call=members[0].call, shared=shared: call(shared | mapped))
        for member, result in zip(members, backend.numpy(function(stacked)), strict=True):
            member.check(backend, result, names)
        assert "while" not in jax.jit(function).lower(stacked).as_text()


@on(framework="jax")
@pytest.mark.parametrize("indptr", [None, [0, 2, 5]], ids=["plain", "grouped"])
def test_vmap_over_everything(backend, indptr):
    import jax

    members = [Problem("int8-row", 5, 24, 32, indptr=indptr, seed=seed) for seed in range(3)]
    stacked = {
        name: backend.array(np.stack([each.arrays[name] for each in members])) for name in members[0].arrays
    }
    for member, result in zip(members, backend.numpy(jax.vmap(members[0].call)(stacked)), strict=True):
        member.check(backend, result)


@on(framework="jax")
def test_vmap_of_gemm_keeps_its_axis_apart_from_the_batch(backend, rng):
    import jax

    a, b = (values_of(rng, shape, "float32", True) for shape in [(3, 4, 5), (3, 5, 6)])
    result = jax.vmap(kernrt.gemm, in_axes=(0, None))(backend.array(a), backend.array(b))
    assert_stored(backend.numpy(result), reference.gemm(a[:, None], b), None, "vmap")


def two_products(x, first, second):
    return kernrt.linear(kernrt.linear(x, first, next_weight=second), second)


def check_compiled_next_weight(backend, rng):
    shapes = [(3, 64), (128, 64), (72, 128)]
    x, first, second = (rng.integers(-1, 2, shape).astype(np.float16) for shape in shapes)
    result = compiled(backend, two_products)(*map(backend.array, (x, first, second)))
    np.testing.assert_array_equal(backend.numpy(result), x @ first.T @ second.T)


@on(framework="torch")
def test_next_weight_under_torch_compile(backend, rng):
    check_compiled_next_weight(backend, rng)


@on(framework="jax")
def test_next_weight_under_jit(backend, rng):
    check_compiled_next_weight(backend, rng)
