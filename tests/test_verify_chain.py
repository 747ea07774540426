import numpy as np
import pytest

import kernrt
from backends import DTYPES, on
from chi_squared import assert_distributed
from drafts import Language, assert_equal, draw_from, make_chain, moved, peaked, run
from reference import speculation as reference
from row_checks import Padded


def verify(backend, *arrays, **options):
    return run(backend, kernrt.verify_chain, *arrays, **options)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("dtype", "batch", "drafts", "vocabulary"),
    [
        ("float32", 4, 3, 128_256),
        ("bfloat16", 4, 2, 50_257),
        ("float16", 2, 1, 2**20),
        pytest.param("bfloat16", 24, 5, 5000, marks=pytest.mark.sanitizer),
        pytest.param("float32", 24, 4, 1027, marks=pytest.mark.sanitizer),
        ("float16", 3, 1023, 7),
        ("float32", 5, 0, 2048),
    ],
)
def test_chain(backend, rng, dtype, batch, drafts, vocabulary, deterministic):
    draft, ids, target = make_chain(rng, batch, drafts, vocabulary, dtype)
    arrays, options = (None if deterministic else draft, ids, target), {"seed": 2**63 + 5, "offset": 2**33}
    expected = reference.verify_chain(*arrays, **options)
    results = verify(backend, *arrays, **options, return_passed=True)
    assert [result.dtype for result in results] == [np.int32] * 3
    assert_equal(results, expected)
    assert_equal(verify(backend, *arrays, **options), expected[:2])


def test_a_worked_example(backend):
    draft = np.float32([[[0.1, 0.2, 0.3, 0.4], [0.2, 0.3, 0.4, 0.1]]])
    target = np.float32([[[0, 0.1, 0.6, 0.3], [1, 0, 0, 0], [0.7, 0.1, 0.1, 0.1]]])
    assert_equal(verify(backend, draft, np.int32([[2, 1]]), target, seed=0), [[[2, 0, -1]], [1]])


def test_minus_one_ends_a_chain(backend):
    """What lies beyond the end is not looked at."""
    target = np.tile(np.eye(4, dtype=np.float32), (3, 1, 1))
    ids, draft = np.int32([[0, 1, 2], [0, -1, 99], [-1, 1, -7]]), target[:, :3].copy()
    draft[1, 1:] = draft[2] = 1
    expected = [[[0, 1, 2, 3], [0, 1, -1, -1], [0, -1, -1, -1]], [3, 1, 0], [3, 1, 0]]
    for probs in (draft, None):
        assert_equal(verify(backend, probs, ids, target, seed=1, return_passed=True), expected)


@pytest.mark.parametrize("varied", ["request", "seed", "offset"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_three_tokens_follow_the_target(backend, rng, deterministic, varied):
    batch = 40_000
    text = np.zeros((batch, 3), np.int32)
    for at in (1, 2):
        text[:, at] = draw_from(rng, Language.DRAFT[text[:, at - 1]])
    options = {"seed": 1}
    if varied != "request":
        options = {"seed": np.ones(batch, np.int32), varied: np.arange(batch, dtype=np.int32)}
    draft = None if deterministic else Language.DRAFT[text[:, :2]]
    tokens, accepted = verify(backend, draft, text[:, 1:], Language.TARGET[text], **options)
    assert set(accepted.tolist()) == {0, 1, 2}
    assert_distributed(Language.outcomes(rng, tokens), Language.JOINT)


def test_drafts_may_be_drawn_with_the_same_seed_and_offset(backend):
    batch, options = 40_000, {"seed": 3, "offset": 4}
    draft, target = np.tile(Language.DRAFT[0], (batch, 1, 1)), np.tile(Language.TARGET[0], (batch, 2, 1))
    ids = backend.numpy(kernrt.sample(backend.array(np.log(draft)), **options))
    assert_distributed(verify(backend, draft, ids, target, **options)[0][:, 0], Language.TARGET[0])


def test_a_token_follows_the_target_across_blocks(backend, rng):
    batch, vocabulary = 3000, 2500
    draft, target = peaked(rng, np.array([[5, 1023, 1024, 2499], [0, 1024, 2048, 2499]]), vocabulary)
    ids = rng.choice(vocabulary, (batch, 1), p=draft / draft.sum(dtype=np.float64))
    tokens, _ = verify(backend, np.tile(draft, (batch, 1, 1)), ids, np.tile(target, (batch, 2, 1)), seed=2)
    assert_distributed(tokens[:, 0] // 64, np.bincount(np.arange(vocabulary) // 64, target))


def test_a_request_follows_its_seed_at_any_batch(backend, rng):
    """These sums round. At this batch an H100's warps weigh several blocks each, and alone they weigh one."""
    batch, vocabulary = (256, 66_000) if backend.on_gpu else (256, 2100)
    ids = rng.integers(0, vocabulary, (batch, 2, 1))
    arrays = peaked(rng, ids[:, :1], vocabulary), ids[:, :1, 0], peaked(rng, ids, vocabulary)
    seeds, offsets = rng.integers(0, 2**32, (2, batch), np.uint32)
    together = verify(backend, *arrays, seed=seeds, offset=offsets)
    assert_equal(verify(backend, *arrays, seed=seeds, offset=offsets), together)
    for request in range(0, batch, 16):
        one = slice(request, request + 1)
        alone = verify(backend, *(array[one] for array in arrays), seed=seeds[one], offset=offsets[one])
        assert_equal(alone, [result[one] for result in together])


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_that_are_no_distributions(backend, dtype):
    draft, target = np.zeros((6, 1, 3000), DTYPES[dtype]), np.zeros((6, 2, 3000), DTYPES[dtype])
    target[1], target[2], target[3], draft[3] = np.nan, -1, np.nan, np.nan
    target[3, 0, 2999] = 2.0**-24
    target[4, 0, 5], target[4, 1, 1030], draft[4] = np.inf, np.inf, -np.inf
    # Nothing is left of this row after the rejection, so the token comes from the row itself.
    target[5, 0, 2000], draft[5, 0, [5, 2000]] = 0.5, 0.5
    expected = [[[-1, -1]] * 3 + [[2999, -1], [5, 1030], [2000, -1]], [0, 0, 0, 0, 1, 0]]
    assert_equal(verify(backend, draft, np.full((6, 1), 5), target, seed=0), expected)


@on(views=True)
@pytest.mark.parametrize(
    ("shift", "ids_type", "out_type"), [(0, np.int64, np.int32), (1, np.int32, np.int64)]
)
def test_views(backend, rng, shift, ids_type, out_type):
    draft, ids, target = make_chain(rng, 9, 3, 4099, "bfloat16")
    seeds = rng.integers(0, 100, (9, 2))
    out = [Padded(backend, np.zeros(shape, out_type)) for shape in [(9, 4), 9, 9]]
    results = kernrt.verify_chain(
        Padded(backend, draft, shift).view,
        backend.array(ids.T.astype(ids_type)).T,
        Padded(backend, target).view,
        seed=backend.array(seeds)[:, 1],
        return_passed=True,
        out=tuple(each.view for each in out),
    )
    assert all(result is each.view for result, each in zip(results, out, strict=True))
    assert_equal([each.read() for each in out], reference.verify_chain(draft, ids, target, seeds[:, 1]))


def test_empty(backend, rng):
    assert_equal(verify(backend, *make_chain(rng, 0, 3, 5000), seed=0), [np.zeros((0, 4)), np.zeros(0)])
    no_tokens = None, np.int32([[-1]]), np.zeros((1, 2, 0), np.float32)
    assert_equal(verify(backend, *no_tokens, seed=0), [[[-1, -1]], [0]])


@pytest.mark.sanitizer
@pytest.mark.parametrize("bad", [-2, 3000, 2**32 + 1])
def test_a_bad_id(backend, rng, bad):
    if bad > 2**31 and backend.framework == "jax":
        bad = 2**31 - 1  # JAX narrows int64
    draft, ids, target = make_chain(rng, 3, 2, 3000)
    expected, ids = reference.verify_chain(draft, ids, target, 0), ids.astype(np.int64)
    ids[1, 1] = bad
    if backend.on_gpu:
        for result in expected:
            result[1] = -1
        assert_equal(verify(backend, draft, ids, target, seed=0, return_passed=True), expected)
    else:
        with backend.raises_for_bad_values(rf"verify_chain: draft_ids\[1, 1\] is {bad}, expected -1 to 2999"):
            verify(backend, draft, ids, target, seed=0)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"draft_ids": np.int32([1, 2])},
            ValueError,
            r"draft_ids has shape \[2\], expected \[batch, drafts\]",
        ),
        ({"draft_ids": np.zeros((3, 1024), np.int32)}, ValueError, "with 0 to 1023 columns"),
        (
            {"draft_ids": np.zeros((3, 2), np.float32)},
            TypeError,
            "draft_ids has dtype float32, expected int32",
        ),
        ({"draft_ids": None}, TypeError, "draft_ids"),
        ({"target_probs": np.zeros((3, 2, 8), np.float32)}, ValueError, r"target_probs .* = \[3, 3, any\]"),
        ({"target_probs": np.zeros((3, 3, 8), np.int32)}, TypeError, "target_probs has dtype int32"),
        ({"draft_probs": np.zeros((3, 2, 9), np.float32)}, ValueError, r"draft_probs .* = \[3, 2, 8\]"),
        (
            {"draft_probs": np.zeros((3, 2, 8), np.float16)},
            TypeError,
            "expected that of target_probs, float32",
        ),
        ({"seed": np.int32([1, 2])}, ValueError, r"seeds has shape \[2\], expected one element or one a row"),
        ({"seed": None}, TypeError, "seed has type NoneType"),
        ({"offset": np.float32([1])}, TypeError, "offsets has dtype float32"),
        ({"out": (np.int32([0]),)}, TypeError, r"out has 1 items, expected a tuple \(tokens, accepted\)"),
        ({"out": (np.zeros((3, 3), np.int32), None)}, TypeError, "accepted is missing"),
        ({"out": (np.zeros((3, 2), np.int32), np.zeros(3, np.int32))}, ValueError, "tokens has shape"),
    ],
)
def test_bad_arguments(backend, rng, changes, error, message):
    arrays = dict(zip(("draft_probs", "draft_ids", "target_probs"), make_chain(rng, 3, 2, 8), strict=True))
    with pytest.raises(error, match=f"verify_chain: .*{message}"):
        verify(backend, **arrays | {"seed": 0} | changes)


def test_too_large_a_vocabulary(backend):
    with pytest.raises(ValueError, match="expected a vocabulary of at most 1048576"):
        verify(backend, None, np.zeros((1, 0), np.int32), np.zeros((1, 1, 2**20 + 1), np.float16), seed=0)


@on(views=True)
def test_an_output_may_not_be_an_input(backend, rng):
    *arrays, tokens, counts = moved(backend, (*make_chain(rng, 3, 2, 8), np.zeros((3, 3), int), np.arange(3)))
    with pytest.raises(ValueError, match="accepted is written, and overlaps seeds"):
        kernrt.verify_chain(*arrays, seed=counts, out=(tokens, counts))
