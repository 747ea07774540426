from functools import partial

import numpy as np
import pytest

import kernrt
from backends import normal, on
from reference import activation as reference
from row_checks import UNIT, Padded, assert_rounded, assert_same_bits

SHAPES = [
    ("bfloat16", (3, 2 * 14336)),
    pytest.param("bfloat16", (5, 2 * 333), marks=pytest.mark.sanitizer),
    ("float16", (700, 3, 2 * 24)),
    ("float16", (2, 2 * 4)),  # the rows are aligned, and their second halves are not
    pytest.param("float32", (2 * 1028,), marks=pytest.mark.sanitizer),
    ("float32", (3, 2 * 1027)),
    ("float32", (0, 64)),
    ("float32", (4, 0)),
]
GATES = {
    "silu": kernrt.silu_and_mul,
    "gelu": kernrt.gelu_and_mul,
    "gelu_tanh": partial(kernrt.gelu_and_mul, approximate="tanh"),
    "clamped_swiglu": kernrt.clamped_swiglu,
}
# An exponential under 2^-125 may be 0. This is that, times a gate and an up.
FLUSHED = 2.0**-115


@pytest.mark.parametrize(("dtype", "shape"), SHAPES)
def test_silu_and_mul(backend, rng, dtype, shape):
    x = normal(rng, shape, dtype)
    x *= 4
    expected = reference.silu_and_mul(x)
    # Rounding the exponential's argument costs in proportion to it.
    roundings = 2 * np.abs(x[..., : shape[-1] // 2].astype(np.float64)) + 12
    out = backend.numpy(kernrt.silu_and_mul(backend.array(x)))
    assert_rounded(out, expected, dtype, roundings * UNIT * np.abs(expected))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize(("dtype", "shape"), SHAPES)
def test_gelu_and_mul(backend, rng, dtype, shape, approximate):
    x = normal(rng, shape, dtype)
    x *= 4
    expected, gate = reference.gelu_and_mul(x, approximate), np.abs(reference.halves(x)[0])
    # The exponential's argument is rounded up to 3 or 6 times. The bound is relative, in the tail too.
    roundings = 3 * gate**2 / 2 + 32 if approximate == "none" else 6 * (1.6 * gate + 0.072 * gate**3) + 12
    out = backend.numpy(kernrt.gelu_and_mul(backend.array(x), approximate=approximate))
    assert_rounded(out, expected, dtype, roundings * UNIT * np.abs(expected) + FLUSHED)


@pytest.mark.parametrize(
    "options", [{}, {"interleave": True}, {"alpha": 0.75, "limit": 2.5}, {"limit": np.inf}]
)
@pytest.mark.parametrize(("dtype", "shape"), SHAPES)
def test_clamped_swiglu(backend, rng, dtype, shape, options):
    x = normal(rng, shape, dtype)
    x *= 4
    expected = reference.clamped_swiglu(x, **options)
    gate = reference.halves(x, options.get("interleave", False))[0]
    roundings = 4 * 1.702 * np.abs(gate) + 12
    out = backend.numpy(kernrt.clamped_swiglu(backend.array(x), **options))
    assert_rounded(out, expected, dtype, roundings * UNIT * np.abs(expected))


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_extreme_gates(backend, name):
    x = np.float16([-6e4, -100, 0, 100, 6e4, np.nan, *[2] * 6])
    out = backend.float64(GATES[name](backend.array(x)))
    np.testing.assert_array_equal(out, [0, 0, 0, 200, 65504, np.nan])


def test_clamping_bounds_infinities_and_keeps_nan(backend):
    pairs = np.float16([[np.inf, np.inf], [100, -np.inf], [-6e4, 3], [np.nan, 1], [1, np.nan]])
    out = backend.float64(kernrt.clamped_swiglu(backend.array(pairs.ravel()), interleave=True))
    np.testing.assert_array_equal(out, [56, -42, 0, np.nan, np.nan])


@pytest.mark.parametrize("name", GATES)
def test_batch_invariance(backend, rng, name):
    x = normal(rng, (256, 2 * 200), "float32")
    together = backend.numpy(GATES[name](backend.array(x)))
    assert_same_bits(backend.numpy(GATES[name](backend.array(x[255:]))), together[255:])


@on(views=True)
@pytest.mark.parametrize("shift", [0, 1])
def test_interleaved_views(backend, rng, shift):
    x = normal(rng, (2, 3, 2 * 72), "bfloat16")
    expected = kernrt.clamped_swiglu(backend.array(np.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)))
    view, out = Padded(backend, x, shift).view, Padded(backend, x[..., :72], shift)
    kernrt.clamped_swiglu(view, interleave=True, out=out.view)
    assert_same_bits(out.read(), backend.numpy(expected))
    with pytest.raises(ValueError, match="out overlaps x, expected separate memory with interleave"):
        kernrt.clamped_swiglu(view, interleave=True, out=view[..., :72])


@on(views=True)
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", GATES)
def test_layout_changes_no_bit(backend, rng, name, dtype, shift):
    x = normal(rng, (2, 3, 2 * 72), dtype)
    expected = backend.numpy(GATES[name](backend.array(x)))
    padded = Padded(backend, x, shift)
    gate = padded.view[..., :72]
    assert GATES[name](padded.view, out=gate) is gate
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
    with pytest.raises(ValueError, match="gelu_and_mul: approximate is 'erf', expected 'none' or 'tanh'"):
        kernrt.gelu_and_mul(ones(2, 8), approximate="erf")
    with pytest.raises(ValueError, match="clamped_swiglu: alpha is inf, expected a finite number"):
        kernrt.clamped_swiglu(ones(2, 8), alpha=np.inf)
    with pytest.raises(ValueError, match="limit is -1, expected 0 or more"):
        kernrt.clamped_swiglu(ones(2, 8), limit=-1.0)
