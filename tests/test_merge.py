import numpy as np
import pytest

import kernrt
from backends import DTYPES, normal, on
from reference import merge as reference
from row_checks import UNIT, Padded, assert_rounded, assert_same_bits, huge_zeros


def two_states(rng, shape, dtype):
    # Far from 0, where exp(lse) would overflow.
    lses = [500 + 4 * normal(rng, shape[:-1], "float32") for _ in range(2)]
    return normal(rng, shape, dtype), lses[0], normal(rng, shape, dtype), lses[1]


def stack(rng, shape, dtype):
    """A fifth of the states are empty, and hold NaN."""
    outs, lses = normal(rng, shape, dtype), 500 + 4 * normal(rng, shape[:-1], "float32")
    empty = rng.random(lses.shape) < 0.2
    outs[empty], lses[empty] = np.nan, -np.inf
    return outs, lses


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


@pytest.mark.parametrize(("out_at", "lse_at"), [(0, 1), (2, 3), (0, 3)])
@pytest.mark.parametrize(
    ("dtype", "shape"), [("float32", (3, 512)), ("bfloat16", (301, 8, 128)), ("float16", (5, 77))]
)
def test_in_place(backend, rng, dtype, shape, out_at, lse_at):
    arrays = two_states(rng, shape, dtype)
    expected = kernrt.merge_states(*map(backend.array, arrays))
    states = [backend.array(array) for array in arrays]
    out, lse = kernrt.merge_states(*states, out=states[out_at], lse=states[lse_at])
    assert_same_bits(backend.numpy(out), backend.numpy(expected[0]))
    assert_same_bits(backend.numpy(lse), backend.numpy(expected[1]))
    assert (out is states[out_at] and lse is states[lse_at]) == backend.updates_in_place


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


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        ("bfloat16", (5, 301, 8, 128), 0),
        ("bfloat16", (7, 8, 3, 72), 1),
        ("float16", (3, 5, 2, 77), -1),
        ("float16", (2, 67, 4, 8), -2),
        ("float32", (3, 4, 523), -2),
        ("float32", (9, 512), 0),
        ("float32", (3, 0, 8, 64), 0),
        ("float32", (3, 4, 0), 0),
    ],
)
def test_a_stack(backend, rng, dtype, shape, axis):
    outs, lses = stack(rng, shape, dtype)
    out, lse = map(backend.numpy, kernrt.merge_states(backend.array(outs), backend.array(lses), axis=axis))
    expected_out, expected_lse = reference.merge_stack(outs, lses, axis)
    magnitude, _ = reference.merge_stack(np.abs(outs), lses, axis)
    # Log-sum-exps this close subtract exactly. That leaves exp and log, and two sums over the states.
    error, seen = (2 * lses.shape[axis] + 12) * UNIT, expected_lse > -np.inf
    assert_rounded(out, expected_out, dtype, error * magnitude)
    assert_rounded(lse[seen], expected_lse[seen], "float32", error)
    assert (lse[~seen] == -np.inf).all()


@pytest.mark.parametrize("count", [0, 1, 6])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_stack_that_saw_no_key(backend, count, axis):
    shape = (count, 3, 8) if axis == 0 else (3, count, 8)
    outs, lses = np.full((*shape, 128), np.nan, np.float16), np.full(shape, -np.inf, np.float32)
    out, lse = kernrt.merge_states(backend.array(outs), backend.array(lses), axis=axis)
    assert (out.shape, lse.shape) == ((3, 8, 128), (3, 8))
    assert distinct(backend, (out, lse)) == [[0], [-np.inf]]


def test_a_stack_of_one_is_that_state(backend, rng):
    outs, lses, _, _ = two_states(rng, (1, 5, 64), "bfloat16")
    out, lse = kernrt.merge_states(backend.array(outs), backend.array(lses), axis=0)
    assert_same_bits(backend.numpy(out), outs[0])
    assert_same_bits(backend.numpy(lse), lses[0])


@pytest.mark.parametrize("others", [0, -np.inf])
def test_a_nan_log_sum_exp_in_a_stack_is_not_hidden(backend, others):
    lses = np.where(np.eye(6, 5), np.nan, others).astype(np.float32)
    merged = kernrt.merge_states(backend.array(np.ones((6, 5, 16), np.float16)), backend.array(lses), axis=1)
    for array in map(backend.float64, merged):
        assert np.isnan(array[:5]).all()
        assert not np.isnan(array[5]).any()


def test_a_stack_of_large_values_does_not_overflow(backend):
    outs, lses = np.full((4, 2, 8), 2.0**127, np.float32), np.zeros((4, 2), np.float32)
    out, _ = kernrt.merge_states(backend.array(outs), backend.array(lses), axis=0)
    assert (backend.numpy(out) == 2.0**127).all()


@on(views=True)
@pytest.mark.parametrize("shift", [0, 1])
def test_the_layout_of_a_stack_changes_no_bit(backend, rng, shift):
    outs, lses = stack(rng, (6, 3, 4, 72), "float32")
    expected = [
        backend.numpy(each) for each in kernrt.merge_states(*map(backend.array, (outs, lses)), axis=0)
    ]
    out, lse = (Padded(backend, np.zeros_like(each)) for each in expected)
    by_token = Padded(backend, outs.swapaxes(0, 1), shift).view, backend.array(lses).swapaxes(0, 1)
    kernrt.merge_states(*by_token, axis=1, out=out.view, lse=lse.view)
    assert_same_bits(out.read(), expected[0])
    assert_same_bits(lse.read(), expected[1])


@on(views=True)
def test_states_beyond_32_bits(backend, rng):
    outs, lses = stack(rng, (3, 4, 128), "float16")
    spread = huge_zeros(backend, (2**23 + 1, 4, 128))[:: 2**22]  # states 2^31 elements apart
    spread[...] = dense = backend.array(outs)
    merged = [kernrt.merge_states(each, backend.array(lses), axis=0)[0] for each in (spread, dense)]
    assert_same_bits(*map(backend.numpy, merged))


def test_bad_arguments_for_a_stack(backend):
    outs, lses = state(backend, 1, 0)
    for arguments, options, error, message in [
        ((outs, lses), {}, ValueError, "merge_states: axis is missing"),
        ((outs, lses, outs, lses), {"axis": 0}, ValueError, "axis is 0 and a second state is given"),
        ((outs, lses), {"axis": 1.0}, TypeError, "axis has type float, expected an integer"),
        ((outs, lses), {"axis": 2}, ValueError, r"axis is 2, expected -2 to 1 for lse_a of shape \[1, 8\]"),
        ((outs, lses), {"axis": -3}, ValueError, "axis is -3, expected -2 to 1"),
        ((outs[0, 0], lses), {"axis": 0}, ValueError, r"out_a has shape \[128\], expected a stack"),
        ((outs, lses[0]), {"axis": 0}, ValueError, r"lse_a has shape \[8\], expected .* of out_a, \[1, 8\]"),
        ((outs, outs), {"axis": 0}, TypeError, "lse_a has dtype bfloat16, expected float32"),
        (
            (outs, lses),
            {"axis": 1, "out": state(backend, 0, 0)[0][0]},
            ValueError,
            r"out has shape \[8, 128\], .* without axis 1",
        ),
        (
            (outs, lses),
            {"axis": 1, "lse": state(backend, 0, 0)[1]},
            ValueError,
            r"lse has shape \[1, 8\], expected .* of out, \[1\]",
        ),
    ]:
        with pytest.raises(error, match=message):
            kernrt.merge_states(*arguments, **options)
