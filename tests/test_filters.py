"""softmax, renormalize, filter_logits and top_k."""

import numpy as np
import pytest

import kernrt
from backends import DTYPES, normal, on
from reference import sampling as reference
from row_checks import Padded, assert_rounded, assert_same_bits
from sampling_rows import FILTERS, filters_by_row, make_logits, make_probs, moved, options_of

each_size = pytest.mark.parametrize(
    ("dtype", "vocabulary"), [("float32", 66_000), ("bfloat16", 20_001), ("float16", 300)]
)


def run(op, backend, rows, **options):
    return backend.numpy(op(backend.array(rows), **moved(backend, options)))


def assert_probabilities(actual, rows, dtype="float32", **options):
    for at, (got, values) in enumerate(zip(actual, rows, strict=True)):
        row = reference.Row(values, **options_of(at, options))
        count = np.clip(np.count_nonzero(got), row.least, row.most)
        expected = row.probabilities(count)
        assert not got[np.setdiff1d(np.arange(len(got)), row.order[:count])].any()
        # An exponent's rounding grows with it. Weights under 2^-125 may be lost.
        error = (row.error - 2.0**-22 * row.log_weights.clip(-99)) * expected + 2.0**-125
        assert_rounded(got, expected, dtype, error)


def assert_filtered(actual, logits, **options):
    for at, (got, values) in enumerate(zip(actual, logits, strict=True)):
        row = reference.Row(values, **options_of(at, options))
        count = (got != -np.inf).sum()
        assert row.least <= count <= row.most
        expected = np.full_like(values, -np.inf)
        expected[row.order[:count]] = values[row.order[:count]]
        assert_same_bits(got, expected)


@each_size
@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_filters(backend, rng, filters, dtype, vocabulary):
    logits, options = make_logits(rng, vocabulary, dtype), {"temperature": 0.8} | filters
    assert_probabilities(run(kernrt.softmax, backend, logits, **options), logits, **options)
    assert_filtered(run(kernrt.filter_logits, backend, logits, **options), logits, **options)
    probs = make_probs(rng, vocabulary, dtype)
    out = run(kernrt.renormalize, backend, probs, **filters, out=np.zeros(probs.shape, np.float32))
    assert_probabilities(out, probs, from_probs=True, **filters)


@pytest.mark.parametrize("vocabulary", [1, 5, 1025, 2**20])
def test_any_vocabulary(backend, rng, vocabulary):
    logits = 3 * normal(rng, (3, vocabulary), "float32")
    options = {"top_k": np.int32([0, 0, 20]), "top_p": np.float32([1, 0.9, 0.9])}
    assert_probabilities(run(kernrt.softmax, backend, logits, **options), logits, **options)


def test_a_few_of_a_flat_row_sum_to_one(backend, rng):
    """They hold few of the units that the whole row was weighed in."""
    logits = normal(rng, (2, 100_000), "float32") / 100
    for options in ({"top_p": 1e-4}, {"top_k": 3, "top_p": 0.5, "joint": True}, {"min_p": 0.995}):
        sums = run(kernrt.softmax, backend, logits, **options).sum(-1, dtype=np.float64)
        np.testing.assert_allclose(sums, 1, rtol=reference.ARITHMETIC)


def test_the_least_temperatures_sum_to_one(backend):
    logits = np.append(np.full(5000, -1e-37), 0).astype(np.float32)
    np.testing.assert_allclose(
        run(kernrt.softmax, backend, logits, temperature=1e-38).sum(dtype=np.float64),
        1,
        rtol=2 * reference.ARITHMETIC,
    )


def test_the_crossing_token_stays_and_the_lower_of_equals(backend):
    probs = np.tile(np.float32([0.25, 0.5, 0, 0.25]), (5, 1))
    options = {"top_p": np.float32([0.5, 0.51, 0.75, 1, 1]), "min_p": np.float32([0, 0, 0, 0.5, 1])}
    kept = probs * [[0, 1, 0, 0], [1, 1, 0, 0], [1, 1, 0, 0], [1, 1, 0, 1], [0, 1, 0, 0]]
    np.testing.assert_allclose(
        run(kernrt.renormalize, backend, probs, **options), kept / kept.sum(-1, keepdims=True), rtol=2.0**-23
    )


@pytest.mark.parametrize("op", [kernrt.softmax, kernrt.filter_logits, kernrt.renormalize])
def test_batch_invariance(backend, rng, op):
    rows = np.tile((make_probs if op is kernrt.renormalize else make_logits)(rng, 34_000), (32, 1))
    options = filters_by_row(rng, 256)
    together = run(op, backend, rows, **options)
    for row in range(0, 256, 25 if backend.framework == "jax" else 5):
        assert_same_bits(run(op, backend, rows[row], **options_of(row, options)), together[row])


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.9}], ids=str)
def test_certain_and_empty_rows(backend, filters):
    logits = np.zeros((4, 3000), np.float32)
    logits[0], logits[1], logits[2, [2500, 7]], logits[3, [1100, 2000]] = np.nan, -np.inf, np.inf, 1
    options = {"temperature": np.float32([1, 0, 1, 0])} | filters
    expected = np.zeros_like(logits)
    expected[2, 7] = expected[3, 1100] = 1
    np.testing.assert_array_equal(run(kernrt.softmax, backend, logits, **options), expected)
    kept = run(kernrt.filter_logits, backend, logits, **options) != -np.inf
    assert kept.sum(-1).tolist() == [
        0,
        0,
        {"top_k": 3, "top_p": 2}[next(iter(filters))] if filters else 3000,
        1,
    ]
    assert not run(kernrt.renormalize, backend, np.float32([[0, 0], [-1, np.nan]]), **filters).any()


@on(views=True)
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("dtype", DTYPES)
def test_views_in_place(backend, rng, dtype, shift):
    logits = normal(rng, (2, 3, 4099), dtype)
    for op in (kernrt.softmax, kernrt.filter_logits):
        padded = Padded(backend, logits, shift)
        assert op(padded.view, top_k=99, out=padded.view) is padded.view
        assert_same_bits(padded.read(), run(op, backend, logits, top_k=99, out=logits))
    assert_probabilities(run(kernrt.softmax, backend, logits[0], out=logits[0]), logits[0], dtype)


@pytest.mark.parametrize("shape", [(0, 9), (3, 0)])
def test_empty(backend, shape):
    rows = np.zeros(shape, np.float32)
    for op in (kernrt.softmax, kernrt.filter_logits, kernrt.renormalize):
        assert run(op, backend, rows, top_p=0.5).shape == shape
    assert [each.shape for each in kernrt.top_k(backend.array(rows), 0)] == [(shape[0], 0)] * 2


@pytest.mark.parametrize("op", [kernrt.softmax, kernrt.filter_logits])
@pytest.mark.parametrize("name", ["temperature", "top_p", "min_p"])
def test_bad_values(backend, op, name):
    logits, options = np.zeros((2, 2000), np.float32), {name: np.float32([-1, 1])}
    if backend.on_gpu:
        assert np.isnan(run(op, backend, logits, **options)).sum(-1).tolist() == [2000, 0]
    else:
        with backend.raises_for_bad_values(f"{name}s holds -1 for row 0"):
            run(op, backend, logits, **options)


def assert_top(results, rows, k):
    for values, ids, row in zip(*results, rows, strict=True):
        order = reference.Row(row).order[:k]
        assert ids.tolist() == order.tolist() + [-1] * (k - len(order))
        assert_same_bits(values, np.where(ids >= 0, row[ids], row.dtype.type(-np.inf)))


@each_size
@pytest.mark.parametrize("k", [1, 20, 300, 5000])
def test_top_k(backend, rng, k, dtype, vocabulary):
    rows, k = make_logits(rng, vocabulary, dtype), min(k, vocabulary)
    assert_top(map(backend.numpy, kernrt.top_k(backend.array(rows), k)), rows, k)


def test_top_k_of_values_that_are_not_finite(backend):
    rows = np.float32([[np.nan, 1, np.inf, -np.inf, np.inf], [np.nan] * 5, [0.0, -0.0, 0.0, -1, 1]])
    assert backend.numpy(kernrt.top_k(backend.array(rows), 4)[1]).tolist() == [
        [2, 4, 1, -1],
        [-1] * 4,
        [4, 0, 1, 2],
    ]


@on(views=True)
def test_top_k_of_views(backend, rng):
    rows = normal(rng, (5, 3001), "float16")
    out = Padded(backend, rows[:, :9]), Padded(backend, np.zeros((5, 9), np.int32), 1)
    kernrt.top_k(Padded(backend, rows, 1).view, 9, out=tuple(each.view for each in out))
    assert_top([each.read() for each in out], rows, 9)
    with pytest.raises(ValueError, match="values overlaps x"):
        kernrt.top_k(out[0].view, 9, out=tuple(each.view for each in out))


def test_bad_arguments(backend):
    rows = backend.array(np.zeros((3, 8), np.float32))
    with pytest.raises(ValueError, match="top_k: k is 9, expected at most the width of x, 8"):
        kernrt.top_k(rows, 9)
    with pytest.raises(ValueError, match="top_k: k is -1"):
        kernrt.top_k(rows, -1)
    with pytest.raises(ValueError, match=r"top_k: out has shape \[3, 8\], expected \[3, 2\]"):
        kernrt.top_k(rows, 2, out=(rows, rows))
    with pytest.raises(TypeError, match="filter_logits: out has dtype float16"):
        kernrt.filter_logits(rows, out=backend.array(np.zeros((3, 8), np.float16)))
    with pytest.raises(ValueError, match=r"softmax: out has shape \[3, 9\]"):
        kernrt.softmax(rows, out=backend.array(np.zeros((3, 9), np.float32)))
    with pytest.raises(TypeError, match="renormalize: probs has dtype int32"):
        kernrt.renormalize(backend.array(np.zeros(3, np.int32)))


@on(gpu=True)
@pytest.mark.sanitizer
@pytest.mark.parametrize("vocabulary", [77, 20_000])
def test_filters_in_a_small_batch(backend, rng, vocabulary):
    logits = make_logits(rng, vocabulary, "bfloat16")
    for filters in FILTERS[::2]:
        assert_probabilities(run(kernrt.softmax, backend, logits, **filters), logits, **filters)
    assert_top(map(backend.numpy, kernrt.top_k(backend.array(logits), 60)), logits, 60)
