"""`gated_linear` gives the bits of `linear` and then the activation, in one launch or in two."""

import itertools

import numpy as np
import pytest

import kernrt
from backends import HAS_HOPPER, ROUNDING, on
from gemm_problems import DENSE, PADDED, Layout, Problem, blank, each_gpu_kernel, each_kernel, each_main_kind
from kernrt._gemm import overridden
from reference import activation as reference

ACTIVATIONS = {
    "silu": kernrt.silu_and_mul,
    "gelu": kernrt.gelu_and_mul,
    "gelu_tanh": lambda x: kernrt.gelu_and_mul(x, approximate="tanh"),
    "clamped_swiglu": kernrt.clamped_swiglu,
}


def gated(problem, inputs, **options):
    rest = dict(inputs)
    return kernrt.gated_linear(rest.pop("x"), rest.pop("weight"), **rest, block=problem.kind.block, **options)


def assert_like_two_ops(backend, problem, layout=PADDED, activation="silu", interleave=False, **overrides):
    inputs = problem.inputs(backend, layout)
    dtype = "bfloat16" if problem.out_dtype == "int32" else problem.out_dtype
    out = blank(backend, (*problem.out_shape[:-1], problem.out_shape[-1] // 2), dtype, layout)
    with overridden(**overrides):
        result = gated(problem, inputs, activation=activation, interleave=interleave, out=out.view)
        both = backend.numpy(problem.call(inputs, out_dtype=dtype))
    if interleave:
        both = np.concatenate([both[..., 0::2], both[..., 1::2]], -1)
    expected = backend.numpy(ACTIVATIONS[activation](backend.array(both)))
    result = out.read() if backend.updates_in_place else backend.numpy(result)
    assert result.tobytes() == expected.tobytes(), f"{problem} {layout} {activation} {overrides}"


@pytest.mark.sanitizer
def test_against_float64(backend):
    problem = Problem("bfloat16", 5, 48, 16, exact=True)
    x, weight, bias = (problem.arrays[name].astype(np.float64) for name in ("x", "weight", "bias"))
    both = (x @ weight.T + bias).astype(problem.arrays["x"].dtype).astype(np.float64)
    result = backend.float64(gated(problem, problem.inputs(backend)))
    np.testing.assert_allclose(result, reference.silu_and_mul(both), rtol=2 * ROUNDING["bfloat16"], atol=1e-6)


@each_main_kind
@each_kernel
def test_every_kind_of_operand(kernels, kind):
    for rows, columns in [(1, 32), (19, 272), (140, 70)]:
        assert_like_two_ops(kernels.backend, Problem(kind, rows, columns, 160), portable=kernels.portable)


@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@each_kernel
def test_every_activation(kernels, activation, interleave):
    for kind in ("bfloat16", "float16"):
        problem = Problem(kind, 37, 208, 136)
        options = {"portable": kernels.portable, "split": 1}
        assert_like_two_ops(kernels.backend, problem, PADDED, activation, interleave, **options)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0), (3, 1), (3, 5), (2, 3, 4)])
@pytest.mark.parametrize("layout", [DENSE, PADDED, Layout(shift=1, skew=3), Layout(transposed=True)])
@each_kernel
def test_leading_axes_and_layouts(kernels, layout, rows):
    for kind, columns in itertools.product(("bfloat16", "e4m3-e4m3-row"), (0, 48)):
        assert_like_two_ops(
            kernels.backend, Problem(kind, rows, columns, 64), layout, portable=kernels.portable
        )


@pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("tile", [pytest.param(1, marks=pytest.mark.sanitizer), 2, 3, 4, 5])
@each_gpu_kernel
def test_every_tile_and_pairing(kernels, tile):
    for rows, columns, sharing in itertools.product((1, 70, 300), (16, 656), (1, 2, 3)):
        choice = {"tile": tile, "sharing": sharing, "split": 1, "portable": kernels.portable}
        assert_like_two_ops(kernels.backend, Problem("bfloat16", rows, columns, 200), **choice)


@pytest.mark.parametrize("rows", [1, 128, 1100])
@on(framework="torch", gpu=True)
def test_a_wide_layer(backend, rows):
    assert_like_two_ops(backend, Problem("bfloat16", rows, 28672, 256))


@on(framework="torch")
def test_under_torch_compile(backend):
    import torch

    inputs = Problem("bfloat16", 7, 64, 32).inputs(backend)
    compiled = torch.compile(kernrt.gated_linear, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**inputs), kernrt.gated_linear(**inputs))


@on(framework="jax")
def test_under_jit_and_vmap(backend):
    import jax

    inputs = Problem("bfloat16", (3, 7), 64, 32, exact=True).inputs(backend)
    mapped = jax.jit(jax.vmap(lambda x: kernrt.gated_linear(**inputs | {"x": x})))
    np.testing.assert_array_equal(mapped(inputs["x"]), kernrt.gated_linear(**inputs))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": np.zeros((7, 8), np.float32)}, ValueError, "weight has shape .*an even number of rows"),
        ({"weight": np.zeros((1, 6, 8), np.float32)}, ValueError, r"weight has shape .*\[2 \* N, K\]"),
        ({"out": np.zeros((2, 6), np.float32)}, ValueError, "out has shape .*and then 3"),
        ({"out": np.zeros((2, 3), np.int32)}, TypeError, "out has dtype int32"),
        ({"bias": np.zeros(3, np.float32)}, ValueError, "bias has shape"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"limit": 1.0}, ValueError, "limit is given"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"gated_linear: {message}"):
        kernrt.gated_linear(
            **{"x": np.zeros((2, 8), np.float32), "weight": np.zeros((6, 8), np.float32)} | change
        )
