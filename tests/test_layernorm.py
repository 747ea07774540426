import numpy as np
import pytest

import kernrt
from backends import normal, on
from reference import norm as reference
from row_checks import UNIT, Padded, assert_rounded, assert_same_bits


def assert_normalised(actual, x, weight, bias, eps=1e-5):
    # The CPU's sums are chains of width / 16 additions. The mean's error is relative to the deviations.
    roundings = x.shape[-1] / 16 + 24
    standardised = reference.layernorm(x, np.ones(1), None, eps)
    error = roundings * UNIT * (np.abs(standardised) + 1) * np.abs(weight.astype(np.float64))
    expected = reference.layernorm(x, weight, bias, eps)
    assert_rounded(actual, expected, x.dtype.name, error + UNIT * np.abs(expected))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "shape"),
    [
        ("bfloat16", "bfloat16", (37, 8, 128)),
        pytest.param("bfloat16", "bfloat16", (3, 111), marks=pytest.mark.sanitizer),
        pytest.param("bfloat16", "float32", (3, 3592), marks=pytest.mark.sanitizer),
        ("bfloat16", "bfloat16", (3, 16384)),
        ("float16", "float32", (3, 109)),
        ("float16", "float32", (3, 5000)),
        ("float16", "float16", (600, 776)),
        ("float16", "float32", (2, 40000)),
        ("float32", "float32", (1,)),
        ("float32", "float32", (2, 4100)),
    ],
)
def test_layernorm(backend, rng, dtype, weight_dtype, shape, has_bias):
    x, weight = normal(rng, shape, dtype), normal(rng, shape[-1], weight_dtype)
    x += 3
    bias = normal(rng, shape[-1], weight_dtype) if has_bias else None
    out = kernrt.layernorm(backend.array(x), backend.array(weight), backend.array(bias) if has_bias else None)
    assert_normalised(backend.numpy(out), x, weight, bias)


@pytest.mark.parametrize("width", [111, 1000, 4096])
def test_a_mean_that_dwarfs_the_deviations(backend, rng, width):
    x, weight = normal(rng, (3, width), "float32") + np.float32([[1e3], [-1e5], [1e6]]), np.ones(width, "f")
    assert_normalised(
        backend.numpy(kernrt.layernorm(backend.array(x), backend.array(weight))), x, weight, None
    )


def test_eps_out_and_rows_that_are_constant_or_not_finite(backend, rng):
    x, weight, bias = (normal(rng, shape, "float32") for shape in ((5, 72), 72, 72))
    x[0], x[1], x[3, 7], x[4, 70] = 0, 1234.567, np.nan, np.inf
    array = backend.array(x)
    out = kernrt.layernorm(array, backend.array(weight), backend.array(bias), 0.5, out=array)
    assert_normalised(backend.numpy(out)[:3], x[:3], weight, bias, 0.5)
    assert np.isnan(backend.numpy(out)[3:]).all()
    assert (out is array) == backend.updates_in_place


@on(views=True)
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(("dtype", "width"), [("float32", 128), ("float32", 3588), ("bfloat16", 8192)])
def test_layout_changes_no_bit(backend, rng, dtype, width, shift):
    arrays = normal(rng, (2, 3, width), dtype), normal(rng, width, "float32"), normal(rng, width, "float32")
    out = Padded(backend, np.zeros_like(arrays[0]), shift)
    kernrt.layernorm(*(Padded(backend, array, shift).view for array in arrays), out=out.view)
    assert_same_bits(out.read(), backend.numpy(kernrt.layernorm(*map(backend.array, arrays))))


@pytest.mark.parametrize("width", [64, 4096])
def test_batch_invariance(backend, rng, width):
    x, weight = normal(rng, (256, width), "float32"), backend.array(normal(rng, width, "float32"))
    x[254] = np.nan
    together = backend.numpy(kernrt.layernorm(backend.array(x), weight))
    assert_same_bits(backend.numpy(kernrt.layernorm(backend.array(x[255:]), weight)), together[255:])


@pytest.mark.parametrize("shape", [(0, 4096), (3, 0)])
def test_empty(backend, rng, shape):
    x, weight = (backend.array(normal(rng, size, "bfloat16")) for size in (shape, shape[1]))
    assert backend.numpy(kernrt.layernorm(x, weight, weight)).shape == shape


def test_bad_arguments(backend):
    def ones(*shape, dtype=np.float16):
        return backend.array(np.ones(shape, dtype))

    x, weight = ones(2, 8), ones(8)
    with pytest.raises(ValueError, match=r"layernorm: weight has shape \[4\], expected \[width\] = \[8\]"):
        kernrt.layernorm(x, ones(4))
    with pytest.raises(TypeError, match="weight has dtype int32, expected that of x, float16, or float32"):
        kernrt.layernorm(x, ones(8, dtype=np.int32))
    with pytest.raises(TypeError, match="bias has dtype float32, expected that of weight, float16"):
        kernrt.layernorm(x, weight, ones(8, dtype=np.float32))
    with pytest.raises(ValueError, match=r"bias has shape \[2, 8\], expected that of weight, \[8\]"):
        kernrt.layernorm(x, weight, x)
    with pytest.raises(TypeError, match="bias has type float"):
        kernrt.layernorm(x, weight, 1e-5)
    with pytest.raises(ValueError, match=r"out has shape \[3, 8\]"):
        kernrt.layernorm(x, weight, out=ones(3, 8))
    with pytest.raises(ValueError, match="eps is -1"):
        kernrt.layernorm(x, weight, eps=-1.0)
