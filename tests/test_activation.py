import numpy as np
import pytest
from row_checks import UNIT, Padded, assert_rounded, assert_same_bits

import kernrt
from backends import normal, on
from reference import activation as reference


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("bfloat16", (3, 2 * 14336)),
        ("bfloat16", (5, 2 * 333)),
        ("float16", (700, 3, 2 * 24)),
        ("float16", (2, 2 * 4)),  # the rows are aligned, and their second halves are not
        ("float32", (2 * 1028,)),
        ("float32", (0, 64)),
        ("float32", (4, 0)),
    ],
)
def test_silu_and_mul(backend, rng, dtype, shape):
    x = normal(rng, shape, dtype)
    x *= 4
    expected = reference.silu_and_mul(x)
    # Rounding the exponential's argument costs in proportion to it.
    roundings = 2 * np.abs(x[..., : shape[-1] // 2].astype(np.float64)) + 12
    out = backend.numpy(kernrt.silu_and_mul(backend.array(x)))
    assert_rounded(out, expected, dtype, roundings * UNIT * np.abs(expected))


def test_extreme_gates(backend):
    x = np.float16([-6e4, -100, 0, 100, 6e4, np.nan, *[2] * 6])
    out = backend.float64(kernrt.silu_and_mul(backend.array(x)))
    np.testing.assert_array_equal(out, [0, 0, 0, 200, 65504, np.nan])


@on(views=True)
@pytest.mark.parametrize("shift", [0, 1])
def test_layout_changes_no_bit(backend, rng, shift):
    x = normal(rng, (2, 3, 2 * 72), "bfloat16")
    expected = backend.numpy(kernrt.silu_and_mul(backend.array(x)))
    padded = Padded(backend, x, shift)
    gate = padded.view[..., :72]
    assert kernrt.silu_and_mul(padded.view, out=gate) is gate
    assert_same_bits(padded.read(), np.concatenate([expected, x[..., 72:]], axis=-1))


def test_bad_arguments(backend):
    def ones(*shape):
        return backend.array(np.ones(shape, np.float32))

    with pytest.raises(ValueError, match=r"silu_and_mul: x has shape \[2, 7\], expected an even last axis"):
        kernrt.silu_and_mul(ones(2, 7))
    with pytest.raises(ValueError, match=r"x has shape \[\]"):
        kernrt.silu_and_mul(ones())
    with pytest.raises(TypeError, match="x has type NoneType"):
        kernrt.silu_and_mul(None)
    with pytest.raises(ValueError, match=r"out has shape \[2, 8\], expected half the width of x, 4"):
        kernrt.silu_and_mul(ones(2, 8), out=ones(2, 8))
    with pytest.raises(ValueError, match=r"out has shape \[3, 4\], expected .* leading axes of x, \[2\]"):
        kernrt.silu_and_mul(ones(2, 8), out=ones(3, 4))
