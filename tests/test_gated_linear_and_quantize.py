"""`gated_linear_and_quantize` gives the bits of `linear` and then `gate_and_quantize`, fused or not."""

import itertools

import numpy as np
import pytest

import kernrt
from backends import HAS_HOPPER, ROUNDING, on
from gemm_problems import (
    DENSE,
    E4M3,
    E5M2,
    PADDED,
    STORED,
    Held,
    Layout,
    Problem,
    each_gpu_kernel,
    each_kernel,
    each_main_kind,
)
from kernrt._gemm import overridden
from reference import activation as reference

TARGETS = [{"scale": 0.37}, {}, {"group_size": 128}, {"group_size": 24}]


def fused(problem, inputs, dtype=E4M3, **options):
    rest = dict(inputs)
    x, weight = rest.pop("x"), rest.pop("weight")
    return kernrt.gated_linear_and_quantize(x, weight, dtype, **rest, block=problem.kind.block, **options)


def assert_like_two_ops(backend, problem, overrides, layout=PADDED, dtype=E4M3, **options):
    inputs = problem.inputs(backend, layout)
    shape = *problem.out_shape[:-1], problem.out_shape[-1] // 2
    out = Held(backend, np.full(shape, 96, STORED[dtype]), layout._replace(transposed=False), fill=96)
    with overridden(**overrides):
        result, scales = fused(problem, inputs, dtype, out=out.view, **options)
        both = problem.call(inputs)
    expected, expected_scales = kernrt.gate_and_quantize(both, dtype, **options)
    subject = f"{problem} {layout} {options} {overrides}"
    result = out.read() if backend.updates_in_place else backend.numpy(result)
    assert result.tobytes() == backend.numpy(expected).tobytes(), subject
    if "scale" in options:
        assert scales is options["scale"]
    else:
        np.testing.assert_array_equal(backend.numpy(scales), backend.numpy(expected_scales), subject)


@pytest.mark.sanitizer
def test_against_float64(backend):
    problem = Problem("e4m3-e4m3-number", 5, 64, 16, exact=True)
    x, weight, bias = (problem.arrays[name].astype(np.float64) for name in ("x", "weight", "bias"))
    both = (0.75 * x @ weight.T + bias).astype(STORED["bfloat16"]).astype(np.float64)
    expected = (reference.silu_and_mul(both) / 0.5).clip(-448, 448)
    result, _ = fused(problem, problem.inputs(backend), scale=0.5)
    # Half a step of e4m3's normal and subnormal numbers.
    np.testing.assert_allclose(
        backend.float64(result), expected, rtol=2**-4 + ROUNDING["float16"], atol=2**-10
    )


@each_main_kind
@each_kernel
def test_every_kind_of_operand(kernels, kind):
    for (rows, columns), target in zip([(1, 32), (19, 272), (140, 512), (3, 70)], TARGETS, strict=True):
        problem = Problem(kind, rows, columns, 160)
        assert_like_two_ops(kernels.backend, problem, {"portable": kernels.portable}, **target)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, "int8"])
@pytest.mark.parametrize("scaling", ["number", "tensor", "row"])
@each_kernel
def test_every_target(kernels, scaling, dtype):
    given = {"scale": kernels.backend.array(np.float32([0.21]))}
    for target, bias in itertools.product([*TARGETS, given], (False, True)):
        problem = Problem(f"e4m3-e4m3-{scaling}", 21, 544, 144, bias=bias)
        assert_like_two_ops(kernels.backend, problem, {"portable": kernels.portable}, dtype=dtype, **target)


@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "clamped_swiglu"])
@each_kernel
def test_every_activation(kernels, activation, interleave):
    options = {"activation": activation, "interleave": interleave, "scale": 0.1}
    overrides = {"portable": kernels.portable, "split": 1}
    assert_like_two_ops(kernels.backend, Problem("e4m3-e4m3-row", 37, 224, 144), overrides, **options)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0), (3, 1), (3, 5), (2, 3, 4)])
@pytest.mark.parametrize("layout", [DENSE, PADDED, Layout(shift=1, skew=3)])
@each_kernel
def test_leading_axes_and_layouts(kernels, layout, rows):
    for columns, target in itertools.product((0, 48, 64), TARGETS[:3]):
        problem = Problem("e4m3-e4m3-row", rows, columns, 64)
        assert_like_two_ops(kernels.backend, problem, {"portable": kernels.portable}, layout, **target)


@pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("tile", [pytest.param(1, marks=pytest.mark.sanitizer), 2, 3, 4, 5])
@each_gpu_kernel
def test_every_tile_and_pairing(kernels, tile):
    for rows, columns, sharing in itertools.product((1, 70, 300), (32, 672), (1, 2, 3)):
        choice = {"tile": tile, "width": rows, "sharing": sharing, "split": 1, "ctas": 4}
        problem = Problem("e4m3-e4m3-row", rows, columns, 208)
        assert_like_two_ops(kernels.backend, problem, {**choice, "portable": kernels.portable}, scale=0.3)


@pytest.mark.parametrize("rows", [1, 128, 1100])
@pytest.mark.parametrize(("scaling", "target"), [("row", {"scale": 0.3}), ("1x128", {"group_size": 128})])
@on(framework="torch", gpu=True)
def test_a_wide_layer(backend, scaling, target, rows):
    assert_like_two_ops(backend, Problem(f"e4m3-e4m3-{scaling}", rows, 36864, 256), {}, **target)


@on(framework="torch")
def test_under_torch_compile(backend):
    import torch

    inputs = Problem("bfloat16", 7, 64, 32).inputs(backend)
    compiled = torch.compile(kernrt.gated_linear_and_quantize, fullgraph=True, backend="aot_eager")
    expected = kernrt.gated_linear_and_quantize(**inputs, dtype="int8")
    torch.testing.assert_close(compiled(**inputs, dtype="int8"), expected, rtol=0, atol=0)


@on(framework="jax")
def test_under_jit_and_vmap(backend):
    import jax

    inputs = Problem("bfloat16", (3, 7), 64, 32, exact=True).inputs(backend) | {"dtype": "int8"}
    mapped = jax.jit(jax.vmap(lambda x: kernrt.gated_linear_and_quantize(**inputs | {"x": x})))
    for part, expected in zip(mapped(inputs["x"]), kernrt.gated_linear_and_quantize(**inputs), strict=True):
        np.testing.assert_array_equal(part, expected)


ROW_SCALES = np.ones((2, 1), np.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": np.zeros((7, 16), np.int8)}, ValueError, "weight has shape .*an even number of rows"),
        ({"out": np.zeros((2, 6), np.int8)}, ValueError, "out has shape .*and then 3"),
        ({"dtype": "bfloat16"}, TypeError, "dtype is bfloat16"),
        ({"out_scales": np.zeros((2, 2), np.float32)}, ValueError, "out_scales has shape"),
        ({"x_scale": ROW_SCALES, "out_scales": ROW_SCALES}, ValueError, "out_scales .*overlaps x_scales"),
        ({"scale": -1.0}, ValueError, "scale is -1"),
    ],
)
def test_bad_arguments(change, error, message):
    operands = {"x": np.zeros((2, 16), np.int8), "weight": np.zeros((6, 16), np.int8), "dtype": "int8"}
    with pytest.raises(error, match=f"gated_linear_and_quantize: {message}"):
        kernrt.gated_linear_and_quantize(**operands | change)
