import numpy as np
import pytest

import kernrt
from backends import DTYPES, normal, on
from reference import norm as reference
from row_checks import UNIT, Padded, assert_rounded, assert_same_bits

# Part of a warp, an odd width, two and four packs a thread, and too wide for registers.
CASES = [
    ("bfloat16", (37, 8, 128)),
    ("bfloat16", (3, 111)),
    ("bfloat16", (3, 3584)),
    ("bfloat16", (3, 16384)),
    ("float16", (600, 776)),
    ("float16", (2, 40000)),
    ("float32", (1,)),
    ("float32", (2, 4100)),
]


def assert_normalised(actual, expected, dtype):
    # The CPU has the longest chains of additions, of width / 16. The root halves their error.
    roundings = expected.shape[-1] / 32 + 24
    assert_rounded(actual, expected, dtype, roundings * UNIT * np.abs(expected))


@pytest.mark.parametrize(("dtype", "shape"), CASES)
def test_rmsnorm(backend, rng, dtype, shape):
    x, weight = normal(rng, shape, dtype), normal(rng, shape[-1], dtype)
    out = kernrt.rmsnorm(backend.array(x), backend.array(weight))
    assert_normalised(backend.numpy(out), reference.rmsnorm(x, weight), dtype)


@pytest.mark.parametrize(("dtype", "shape"), CASES)
def test_add_rmsnorm(backend, rng, dtype, shape):
    arrays = normal(rng, shape, dtype), normal(rng, shape, dtype), normal(rng, shape[-1], dtype)
    x, residual, weight = map(backend.array, arrays)
    new_x, new_residual = kernrt.add_rmsnorm(x, residual, weight, 0.25, weight_offset=1.0)
    expected, total = reference.add_rmsnorm(*arrays, 0.25, 1.0)
    assert_normalised(backend.numpy(new_x), expected, dtype)
    assert_same_bits(backend.numpy(new_residual), total.astype(np.float32).astype(DTYPES[dtype]))
    assert (new_x is x and new_residual is residual) == backend.updates_in_place


def test_rmsnorm_options_and_out(backend, rng):
    x, weight = normal(rng, (3, 64), "float32"), normal(rng, 64, "float32")
    x[1] = 0
    array = backend.array(x)
    out = kernrt.rmsnorm(array, backend.array(weight), 0.5, weight_offset=1.0, out=array)
    assert_normalised(backend.numpy(out), reference.rmsnorm(x, weight, 0.5, 1.0), "float32")
    assert (out is array) == backend.updates_in_place


@on(views=True)
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("width", [128, 3584, 8192])
def test_layout_changes_no_bit(backend, rng, width, shift):
    arrays = [normal(rng, shape, "float32") for shape in ((2, 3, 2, width), (2, 3, 2, width), width)]
    x, residual, weight = (Padded(backend, array, shift) for array in arrays)
    out = Padded(backend, np.zeros_like(arrays[0]), shift)
    dense = [backend.array(array) for array in arrays]

    kernrt.rmsnorm(x.view, weight.view, out=out.view)
    assert_same_bits(out.read(), backend.numpy(kernrt.rmsnorm(dense[0], dense[2])))
    kernrt.add_rmsnorm(x.view, residual.view, weight.view)
    for padded, expected in zip((x, residual), kernrt.add_rmsnorm(*dense), strict=True):
        assert_same_bits(padded.read(), backend.numpy(expected))


@on(views=True)
def test_add_rmsnorm_offset_by_one_element(backend, rng):
    arrays = [normal(rng, shape, "bfloat16") for shape in ((3, 3584), (3, 3584), 3584)]
    x = Padded(backend, arrays[0], shift=1)
    kernrt.add_rmsnorm(x.view, backend.array(arrays[1]), backend.array(arrays[2]))
    assert_normalised(x.read(), reference.add_rmsnorm(*arrays)[0], "bfloat16")


@on(views=True)
@pytest.mark.sanitizer
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_rmsnorm_over_the_heads_of_a_fused_qkv(backend, rng, dim):
    values, weight = normal(rng, (37, 6 + 2 + 2, dim), "bfloat16"), normal(rng, dim, "bfloat16")
    qkv = backend.array(values)
    for heads in (qkv[:, :6], qkv[:, 6:8]):
        kernrt.rmsnorm(heads, backend.array(weight), out=heads)
    result = backend.numpy(qkv)
    assert_normalised(result[:, :8], reference.rmsnorm(values[:, :8], weight), "bfloat16")
    assert_same_bits(result[:, 8:], values[:, 8:])


@pytest.mark.parametrize("width", [64, 512])
def test_batch_invariance(backend, rng, width):
    x, weight = normal(rng, (4500, width), "float32"), backend.array(normal(rng, width, "float32"))
    x[4498] = np.nan
    together = backend.numpy(kernrt.rmsnorm(backend.array(x), weight))
    assert_same_bits(backend.numpy(kernrt.rmsnorm(backend.array(x[4499:]), weight)), together[4499:])


def test_stores_saturate(backend):
    x, residual, weight = (backend.array(np.float16([6e4, -6e4, 0, 0])) for _ in range(3))
    x, residual = kernrt.add_rmsnorm(x, residual, weight)
    assert backend.float64(x).tolist() == [65504, 65504, 0, 0]
    assert backend.float64(residual).tolist() == [65504, -65504, 0, 0]


@pytest.mark.parametrize("shape", [(0, 4096), (3, 0)])
def test_empty(backend, rng, shape):
    x, residual, weight = (backend.array(normal(rng, size, "bfloat16")) for size in (shape, shape, shape[1]))
    assert backend.numpy(kernrt.rmsnorm(x, weight)).shape == shape
    assert backend.numpy(kernrt.add_rmsnorm(x, residual, weight)[1]).shape == shape


def test_bad_arguments(backend):
    def ones(*shape, dtype=np.float32):
        return backend.array(np.ones(shape, dtype))

    x, weight = ones(2, 8), ones(8)
    with pytest.raises(ValueError, match=r"rmsnorm: weight has shape \[4\], expected \[width\] = \[8\]"):
        kernrt.rmsnorm(x, ones(4))
    with pytest.raises(TypeError, match="weight has dtype float16, expected that of x, float32"):
        kernrt.rmsnorm(x, ones(8, dtype=np.float16))
    with pytest.raises(ValueError, match=r"out has shape \[3, 8\], expected that of x, \[2, 8\]"):
        kernrt.rmsnorm(x, weight, out=ones(3, 8))
    with pytest.raises(ValueError, match=r"x has shape \[\], expected at least one axis"):
        kernrt.rmsnorm(ones(), weight)
    with pytest.raises(TypeError, match="x has type list"):
        kernrt.rmsnorm([1.0], weight)
    with pytest.raises(ValueError, match="eps is -1"):
        kernrt.rmsnorm(x, weight, -1.0)
    with pytest.raises(ValueError, match="weight_offset is nan"):
        kernrt.rmsnorm(x, weight, weight_offset=np.nan)
    with pytest.raises(ValueError, match=r"add_rmsnorm: residual has shape \[8\]"):
        kernrt.add_rmsnorm(x, ones(8), weight)
    with pytest.raises(ValueError, match="x and residual are both written"):
        kernrt.add_rmsnorm(x, x, weight)
    assert (backend.numpy(kernrt.rmsnorm(x, weight, 0.0)) == 1).all()
