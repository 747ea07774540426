import numpy as np
import pytest
from row_checks import UNIT, Padded, assert_rounded, assert_same_bits

import kernrt
from backends import DTYPES, normal, on
from reference import merge as reference


def two_states(rng, shape, dtype):
    # Far from 0, where exp(lse) would overflow.
    lses = [500 + 4 * normal(rng, shape[:-1], "float32") for _ in range(2)]
    return normal(rng, shape, dtype), lses[0], normal(rng, shape, dtype), lses[1]


def state(backend, value, lse):
    return backend.array(np.full((1, 8, 128), value, DTYPES["bfloat16"])), backend.array(
        np.full((1, 8), lse, np.float32)
    )


def distinct(backend, arrays):
    return [np.unique(backend.float64(array)).tolist() for array in arrays]


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("bfloat16", (301, 8, 128)), ("float16", (3, 5, 77)), ("float32", (3, 512)), ("float32", (0, 8, 64))],
)
def test_merge_states(backend, rng, dtype, shape):
    arrays = out_a, lse_a, out_b, lse_b = two_states(rng, shape, dtype)
    out, lse = kernrt.merge_states(*map(backend.array, arrays))
    expected_out, expected_lse = reference.merge_states(*arrays)
    # The weights' relative error. Rounding the exponential's argument costs in proportion to it.
    error = (np.abs(lse_a - lse_b) + 12) * UNIT
    magnitude = np.abs(out_a.astype(np.float64)) + np.abs(out_b.astype(np.float64))
    assert_rounded(backend.numpy(out), expected_out, dtype, error[..., None] * magnitude)
    assert_rounded(backend.numpy(lse), expected_lse, "float32", error)


def test_empty_states(backend):
    empty = kernrt.merge_states(*state(backend, 0, -np.inf), *state(backend, 0, -np.inf))
    assert distinct(backend, empty) == [[0], [-np.inf]]
    assert distinct(backend, kernrt.merge_states(*empty, *state(backend, 3, 0))) == [[3], [0]]
    assert distinct(
        backend, kernrt.merge_states(*state(backend, 3, 0), *state(backend, np.nan, -np.inf))
    ) == [[3], [0]]


def test_nan_log_sum_exp_is_not_hidden(backend):
    states = state(backend, 1, np.nan), state(backend, 0, -np.inf)
    for first, second in (states, states[::-1]):
        assert all(np.isnan(backend.float64(array)).all() for array in kernrt.merge_states(*first, *second))


def test_log_sum_exp_is_natural(backend):
    """The means of 1 to 2 and of 3 to 8 give that of 1 to 8."""
    out, lse = kernrt.merge_states(*state(backend, 1.5, np.log(2)), *state(backend, 5.5, np.log(6)))
    assert (backend.float64(out) == 4.5).all()
    np.testing.assert_allclose(backend.float64(lse), np.log(8), rtol=12 * UNIT)


def test_in_place(backend, rng):
    arrays = two_states(rng, (3, 512), "float32")
    expected = kernrt.merge_states(*map(backend.array, arrays))
    out_a, lse_a, out_b, lse_b = map(backend.array, arrays)
    out, lse = kernrt.merge_states(out_a, lse_a, out_b, lse_b, out=out_a, lse=lse_b)
    assert_same_bits(backend.numpy(out), backend.numpy(expected[0]))
    assert_same_bits(backend.numpy(lse), backend.numpy(expected[1]))
    assert (out is out_a and lse is lse_b) == backend.updates_in_place


@on(views=True)
@pytest.mark.parametrize("shift", [0, 1])
def test_layout_changes_no_bit(backend, rng, shift):
    arrays = two_states(rng, (3, 4, 72), "bfloat16")
    expected = kernrt.merge_states(*map(backend.array, arrays))
    out, lse = Padded(backend, arrays[0], shift), Padded(backend, arrays[1])
    head_major_lse = backend.array(arrays[3].T).T
    kernrt.merge_states(
        out.view, lse.view, backend.array(arrays[2]), head_major_lse, out=out.view, lse=lse.view
    )
    assert_same_bits(out.read(), backend.numpy(expected[0]))
    assert_same_bits(lse.read(), backend.numpy(expected[1]))


def test_bad_arguments(backend):
    out, lse = state(backend, 1, 0)
    with pytest.raises(
        ValueError, match=r"merge_states: lse_b has shape \[8\], expected .* of out_a, \[1, 8\]"
    ):
        kernrt.merge_states(out, lse, out, backend.array(np.zeros(8, np.float32)))
    with pytest.raises(TypeError, match="lse_a has dtype float16, expected float32"):
        kernrt.merge_states(out, backend.array(np.zeros((1, 8), np.float16)), out, lse)
    with pytest.raises(TypeError, match="out_b has dtype float32, expected that of out_a, bfloat16"):
        kernrt.merge_states(out, lse, lse, lse)
    with pytest.raises(TypeError, match="out_b is missing"):
        kernrt.merge_states(out, lse, None, lse)
