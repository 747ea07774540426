"""The ops that quantise a norm or a gated activation, and all the quantisers under compilers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import kernrt
from backends import DTYPES, normal, on
from reference import activation, norm
from reference import quantize as reference
from row_checks import UNIT, Padded, assert_same_bits

E4M3 = "float8_e4m3fn"


class Fusion(NamedTuple):
    fused: Callable
    first_part: Callable
    reference: Callable
    shapes: Callable  # of the arguments, from the leading axes and the width

    def arguments(self, rng, shape, dtype):
        return [normal(rng, each, dtype) for each in self.shapes(shape[:-1], shape[-1])]


def gate(name, part, definition, **options):
    return Fusion(
        partial(kernrt.gate_and_quantize, activation=name, **options),
        partial(part, **options),
        partial(definition, **options),
        lambda leading, width: [(*leading, 2 * width)],
    )


NORM = {"eps": 0.25, "weight_offset": 1.0}
TANH = {"approximate": "tanh"}
FUSIONS = {
    "rmsnorm": Fusion(
        partial(kernrt.rmsnorm_and_quantize, **NORM),
        partial(kernrt.rmsnorm, **NORM),
        partial(norm.rmsnorm, **NORM),
        lambda leading, width: [(*leading, width), width],
    ),
    "add_rmsnorm": Fusion(
        partial(kernrt.add_rmsnorm_and_quantize, **NORM),
        lambda *arrays: kernrt.add_rmsnorm(*arrays, **NORM)[0],
        lambda *arrays: norm.add_rmsnorm(*arrays, **NORM)[0],
        lambda leading, width: [(*leading, width), (*leading, width), width],
    ),
    "silu": gate("silu", kernrt.silu_and_mul, activation.silu_and_mul),
    "gelu": gate("gelu", kernrt.gelu_and_mul, activation.gelu_and_mul),
    "gelu_tanh": gate(
        "gelu_tanh", partial(kernrt.gelu_and_mul, **TANH), partial(activation.gelu_and_mul, **TANH)
    ),
    "clamped_swiglu": gate(
        "clamped_swiglu",
        kernrt.clamped_swiglu,
        activation.clamped_swiglu,
        alpha=1.5,
        limit=2.0,
        interleave=True,
    ),
}
each_fusion = pytest.mark.parametrize("fusion", FUSIONS.values(), ids=list(FUSIONS))
each_scaling = pytest.mark.parametrize(
    "options", [{}, {"group_size": 128}, {"group_size": 100}, {"scale": 0.25}], ids=str
)


def arrays_of(backend, results):
    """Without a scale that was given as a number."""
    return [backend.numpy(each) for each in results if not isinstance(each, float)]


def assert_all_same(backend, actual, expected):
    for pair in zip(arrays_of(backend, actual), arrays_of(backend, expected), strict=True):
        assert_same_bits(*pair)


@each_fusion
@each_scaling
@pytest.mark.parametrize(
    ("x_dtype", "shape", "dtype"),
    [
        ("bfloat16", (37, 3, 192), E4M3),
        pytest.param("bfloat16", (3, 111), "int8", marks=pytest.mark.sanitizer),
        pytest.param("bfloat16", (3, 2880), E4M3, marks=pytest.mark.sanitizer),
        ("bfloat16", (2, 16392), "int8"),
        ("float16", (2, 40000), "float8_e5m2"),
    ],
)
def test_against_float64(backend, rng, fusion, x_dtype, shape, dtype, options):
    arrays = fusion.arguments(rng, shape, x_dtype)
    quantised, scales, *residual = fusion.fused(*map(backend.array, arrays), dtype, **options)
    expected, group_size = fusion.reference(*arrays), options.get("group_size")
    # What the tests of the norms and activations allow. It is far less than a rounding to 16 bits.
    error = (shape[-1] / 32 + 128) * UNIT
    if "scale" not in options:
        scales = backend.float64(scales)
        np.testing.assert_allclose(scales, reference.scales_of(expected, dtype, group_size), rtol=error)
    exact = expected / reference.spread(scales, shape[-1], group_size)
    exact = np.clip(exact, -128 if dtype == "int8" else -reference.LARGEST[dtype], reference.LARGEST[dtype])
    bound = reference.spacing(exact, dtype) / 2 + error * np.abs(exact)
    np.testing.assert_array_less(np.abs(backend.float64(quantised) - exact), bound)
    if residual:
        total = arrays[0].astype(np.float32) + arrays[1].astype(np.float32)
        assert_same_bits(backend.numpy(residual[0]), total.astype(DTYPES[x_dtype]))


@each_fusion
@each_scaling
@pytest.mark.parametrize("shape", [(5, 333), (600, 4100), (0, 128), (3, 0)])
def test_in_float32_a_fusion_is_its_parts(backend, rng, fusion, shape, options):
    arrays = fusion.arguments(rng, shape, "float32")
    parts = kernrt.quantize(fusion.first_part(*map(backend.array, arrays)), E4M3, **options)
    assert_all_same(backend, fusion.fused(*map(backend.array, arrays), E4M3, **options)[:2], parts)


@on(views=True)
@each_fusion
@each_scaling
@pytest.mark.parametrize("shift", [0, 1])
def test_layout_changes_no_bit(backend, rng, fusion, options, shift):
    arrays = fusion.arguments(rng, (2, 3, 1160), "bfloat16")
    expected = fusion.fused(*map(backend.array, arrays), "int8", **options)
    inputs = [Padded(backend, array, shift) for array in arrays]
    out = Padded(backend, np.zeros((2, 3, 1160), np.int8), shift)
    _, scales, *residual = fusion.fused(*(each.view for each in inputs), "int8", out=out.view, **options)
    written = [backend.array(out.read()), scales, *(backend.array(inputs[1].read()) for _ in residual)]
    assert_all_same(backend, written, expected)
    assert_same_bits(inputs[0].read(), arrays[0])


@each_fusion
@each_scaling
def test_batch_invariance(backend, rng, fusion, options):
    arrays = fusion.arguments(rng, (256, 14336), "bfloat16")
    arrays[0][254] = np.nan
    together = arrays_of(backend, fusion.fused(*map(backend.array, arrays), E4M3, **options))
    last = [backend.array(array[255:] if array.ndim == 2 else array) for array in arrays]
    for alone, among in zip(arrays_of(backend, fusion.fused(*last, E4M3, **options)), together, strict=True):
        assert_same_bits(alone, among[255:])
    assert np.isnan(together[0][254].astype(np.float32)).all()


def test_bad_arguments(backend):
    def ones(*shape, dtype=np.float32):
        return backend.array(np.ones(shape, dtype))

    x, weight = ones(2, 8), ones(8)
    with pytest.raises(ValueError, match=r"rmsnorm_and_quantize: weight has shape \[4\]"):
        kernrt.rmsnorm_and_quantize(x, ones(4), E4M3)
    with pytest.raises(ValueError, match=r"out has shape \[2, 4\], expected that of x"):
        kernrt.rmsnorm_and_quantize(x, weight, "int8", out=ones(2, 4, dtype=np.int8))
    with pytest.raises(ValueError, match=r"add_rmsnorm_and_quantize: residual has shape \[8\]"):
        kernrt.add_rmsnorm_and_quantize(x, ones(8), weight, E4M3)
    with pytest.raises(ValueError, match="gate_and_quantize: activation is 'relu', expected 'silu', 'gelu'"):
        kernrt.gate_and_quantize(x, E4M3, activation="relu")
    with pytest.raises(ValueError, match="limit is given and activation is 'silu', expected it only with"):
        kernrt.gate_and_quantize(x, E4M3, limit=3.0)
    with pytest.raises(ValueError, match=r"out has shape \[2, 8\], expected half the width of x, 4"):
        kernrt.gate_and_quantize(x, "int8", out=ones(2, 8, dtype=np.int8))


def layer(x, residual, weight, scale):
    """Returns every result, so that a compiler may drop none."""
    return [
        kernrt.layernorm(x, weight, weight),
        kernrt.gelu_and_mul(x, approximate="tanh"),
        kernrt.clamped_swiglu(x, interleave=True),
        *kernrt.quantize(x, "int8"),
        *kernrt.quantize(x, E4M3, per_tensor=True),
        kernrt.quantize(x, "float8_e5m2", scale=0.5)[0],
        kernrt.rmsnorm_and_quantize(x, weight, E4M3, scale=scale)[0],
        *kernrt.add_rmsnorm_and_quantize(x, residual, weight, E4M3, group_size=32),
        *kernrt.gate_and_quantize(x, "int8", activation="gelu", group_size=16),
    ]


def layer_inputs(backend, rng, *leading):
    arrays = [normal(rng, shape, "bfloat16") for shape in ((*leading, 80), (*leading, 80), 80)]
    return [[backend.array(each) for each in (*arrays, np.float32([0.1]))] for _ in range(2)]


@on(framework="torch")
def test_torch_compile(backend, rng):
    import torch

    def with_own_dtype(x, *others):
        out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        return [*layer(x, *others), *kernrt.quantize(x, torch.float8_e4m3fn, out=out)]

    torch.compiler.reset()
    compiled = torch.compile(with_own_dtype, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (4, 7):
        first, second = layer_inputs(backend, rng, tokens)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_all_same(backend, compiled(*first), with_own_dtype(*second))


@on(framework="torch", gpu=True)
def test_a_graph_follows_later_values(backend, rng):
    import torch

    captured, _ = layer_inputs(backend, rng, 5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer(*captured)
    later, _ = layer_inputs(backend, rng, 5)
    later[3] *= 3
    for target, source in zip(captured, later, strict=True):
        target.copy_(source)
    graph.replay()
    assert_all_same(backend, results, layer(*later))


@on(framework="jax")
def test_jax_jit_and_vmap(backend, rng):
    import jax

    (x, residual, *shared), _ = layer_inputs(backend, rng, 3, 5)
    assert_all_same(backend, jax.jit(layer)(x, residual, *shared), layer(x, residual, *shared))
    mapped = jax.jit(jax.vmap(layer, (0, 0, None, None)))(x, residual, *shared)
    for at in range(3):
        assert_all_same(backend, [each[at] for each in mapped], layer(x[at], residual[at], *shared))
