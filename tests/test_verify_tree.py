import numpy as np
import pytest

import kernrt
from backends import on
from chi_squared import assert_distributed
from drafts import Language, assert_equal, make_greedy_tree, make_tree, moved, run
from reference import speculation as reference
from row_checks import Padded


def verify(backend, *arrays, **options):
    return run(backend, kernrt.verify_tree, *arrays, **options)


def test_a_worked_example(backend):
    parents, ids = np.int32([[-1, 0, 0, 1, 2, 2]]), np.int32([[0, 7, 8, 9, 5, 6]])
    target = np.int32([[8, 9, 6, 1, 2, 3]])
    expected = [[[8, 6, 3, -1]], [2], [[0, 2, 5, -1]]]
    assert_equal(verify(backend, parents, ids, target, max_depth=3), expected)
    assert_equal(
        verify(backend, parents, ids, np.eye(10, dtype=np.float32)[target], seed=0, max_depth=3), expected
    )


@pytest.mark.parametrize(
    ("nodes", "max_depth"),
    [
        (1, None),
        pytest.param(40, None, marks=pytest.mark.sanitizer),
        (40, 0),
        (40, 2),
        (5, 300),
        (1024, None),
    ],
)
def test_greedy(backend, rng, nodes, max_depth):
    arrays = make_greedy_tree(rng, 40, nodes)
    results = verify(backend, *arrays, max_depth=max_depth)
    assert [result.dtype for result in results] == [np.int32] * 3
    assert_equal(results, reference.verify_tree(*arrays, max_depth=max_depth))


@pytest.mark.parametrize(
    ("dtype", "batch", "nodes", "vocabulary", "options"),
    [
        ("float32", 4, 6, 128_256, {}),
        ("float16", 4, 5, 50_257, {}),
        ("bfloat16", 1, 3, 2**20, {}),
        pytest.param("bfloat16", 24, 20, 5000, {}, marks=pytest.mark.sanitizer),
        pytest.param("float32", 12, 200, 1027, {}, marks=pytest.mark.sanitizer),
        ("float32", 6, 1024, 9, {}),
        ("float32", 6, 1, 9, {}),
        ("float32", 40, 12, 50, {"max_depth": 1}),
        ("float32", 40, 12, 50, {"threshold_single": 0.25}),
        ("float32", 40, 12, 50, {"threshold_acc": 0.5}),
    ],
)
def test_sampled(backend, rng, dtype, batch, nodes, vocabulary, options):
    arrays = make_tree(rng, batch, nodes, vocabulary, dtype)
    options = options | {"seed": -7, "offset": np.arange(batch)}
    assert_equal(verify(backend, *arrays, **options), reference.verify_tree(*arrays, **options))


def test_hundreds_of_rejected_children_are_left_out(backend, rng):
    """The root's children have every token but one, and are far less probable than a uniform can tell."""
    ids = np.stack([rng.permutation(1030)[:1001] for _ in range(8)])
    parents, target = np.zeros_like(ids), np.zeros((8, 1001, 1030), np.float32)
    parents[:, 0] = -1
    np.put_along_axis(target[:, 0], ids, 2.0**-50, axis=1)
    tokens, accepted, _ = verify(backend, parents, ids, target, seed=0, max_depth=1)
    assert_equal([tokens[:, 0], accepted], [ids[:, 0], np.zeros(8)])


@pytest.mark.parametrize("max_depth", [2, 3])
def test_three_tokens_follow_the_target(backend, rng, max_depth):
    """Among four tokens, most families of siblings have a duplicate."""
    batch = 40_000
    parents = np.tile(np.int32([-1, 0, 0, 0, 1, 1, 2, 2, 2, 3, 4, 4, 6]), (batch, 1))
    ids = rng.integers(0, 4, parents.shape, np.int32)
    ids[:, 0] = 0
    tokens, accepted, _ = verify(backend, parents, ids, Language.TARGET[ids], seed=5, max_depth=max_depth)
    assert set(accepted.tolist()) == set(range(max_depth + 1))
    assert_distributed(Language.outcomes(rng, tokens), Language.JOINT)


def test_no_threshold_passes_a_token_of_probability_zero(backend):
    parents, ids = np.int32([[-1, 0, 0, 0]]), np.int32([[0, 0, 1, 2]])
    target = np.float32([[[0, np.nan, 1e-9, 1]] + [[1, 0, 0, 0]] * 3])
    for option in ("threshold_single", "threshold_acc"):
        results = verify(backend, parents, ids, target, seed=0, max_depth=1, **{option: 0})
        assert_equal(results, [[[2, 0]], [1], [[0, 3]]])


def test_rows_that_are_no_distributions(backend):
    """The last has nothing but a rejected child, so its token comes from the row itself."""
    target = np.zeros((4, 2, 2000), np.float32)
    target[1], target[2], target[3, 0, 1500] = np.nan, -1, 2.0**-50
    results = verify(backend, np.int32([[-1, 0]] * 4), np.full((4, 2), 1500), target, seed=0)
    assert_equal(results, [[[-1, -1]] * 3 + [[1500, -1]], [0] * 4, [[0, -1]] * 4])


def test_a_request_follows_its_seed_at_any_batch(backend, rng):
    parents, ids, target = make_tree(rng, 256, 3, 66_000 if backend.on_gpu else 2100)
    arrays, seeds = (parents, ids, target * np.float32(0.999)), np.arange(256, dtype=np.int32)
    together = verify(backend, *arrays, seed=seeds)
    for request in range(0, 256, 16):
        one = slice(request, request + 1)
        alone = verify(backend, *(array[one] for array in arrays), seed=seeds[one])
        assert_equal(alone, [result[one] for result in together])


@on(views=True)
@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize(("one", "other"), [(np.int32, np.int64), (np.int64, np.int32)])
def test_views(backend, rng, greedy, one, other):
    parents, ids, target = make_greedy_tree(rng, 9, 7) if greedy else make_tree(rng, 9, 7, 2051, "float16")
    options = {} if greedy else {"seed": 3}
    out = [Padded(backend, np.zeros(*each)) for each in [((9, 4), one), (9, other), ((9, 4), other)]]
    kernrt.verify_tree(
        backend.array(parents.T.astype(one)).T,
        Padded(backend, ids.astype(other)).view,
        Padded(backend, target.astype(one) if greedy else target, 1).view,
        out=tuple(each.view for each in out),
        **options,
    )
    expected = reference.verify_tree(parents, ids, target, max_depth=3, **options)
    assert_equal([each.read() for each in out], expected)


def test_empty(backend, rng):
    expected = [np.zeros((0, 5)), np.zeros(0), np.zeros((0, 5))]
    assert_equal(verify(backend, *make_greedy_tree(rng, 0, 5)), expected)
    assert_equal(verify(backend, *make_tree(rng, 0, 5, 3000), seed=0), expected)


def test_the_ids_of_padding_and_of_the_root_may_be_anything(backend):
    parents, ids, target = np.int32([[-1, -1, 0]]), np.int32([[-9, -9, 1]]), np.int32([[1, -9, 0]])
    expected = [[[1, 0, -1]], [1], [[0, 2, -1]]]
    assert_equal(verify(backend, parents, ids, target), expected)
    assert_equal(
        verify(backend, parents, ids, np.float32([[[0, 1], [np.nan] * 2, [1, 0]]]), seed=0), expected
    )


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("greedy", "name", "node", "bad", "message"),
    [
        (True, "parents", 0, 0, "-1 for the root"),
        (True, "parents", 1, 2, "an earlier node"),
        (True, "draft_ids", 2, -2, "-1 to 2147483647"),
        (True, "target", 3, -2, "-1 to 2147483647"),
        (False, "parents", 1, 3, "an earlier node"),
        (False, "parents", 2, 2, "an earlier node"),
        (False, "parents", 2, -2, "an earlier node"),
        (False, "parents", 3, 2**31 - 1, "an earlier node"),
        (False, "draft_ids", 3, 3000, "-1 to 2999"),
    ],
)
def test_bad_values(backend, rng, greedy, name, node, bad, message):
    """Each tree is a chain, so a later parent makes a cycle."""
    _, ids, target = make_greedy_tree(rng, 3, 4) if greedy else make_tree(rng, 3, 4, 3000)
    arguments = {"parents": np.int32([[-1, 0, 1, 2]] * 3), "draft_ids": ids, "target": target}
    arguments |= {} if greedy else {"seed": 0}
    expected = reference.verify_tree(**arguments)
    arguments[name][1, node] = bad
    if backend.on_gpu:
        for result in expected:
            result[1] = -1
        assert_equal(verify(backend, **arguments), expected)
    else:
        with backend.raises_for_bad_values(rf"verify_tree: {name}\[1, {node}\] is {bad}, expected {message}"):
            verify(backend, **arguments)


IDS = np.zeros((3, 4), np.int32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"parents": IDS[0]}, ValueError, r"parents has shape \[4\], expected \[batch, nodes\]"),
        ({"parents": IDS[:, :0]}, ValueError, "with 1 to 1024 columns"),
        ({"draft_ids": IDS[:2]}, ValueError, r"draft_ids has shape \[2, 4\], expected that of parents"),
        ({"target": np.zeros((3, 5, 8), np.float32)}, ValueError, r"target has shape \[3, 5, 8\]"),
        (
            {"target": IDS.astype(np.float32), "seed": None},
            TypeError,
            "target has dtype float32, expected int",
        ),
        ({"seed": None}, TypeError, "seed is missing"),
        ({"target": IDS}, ValueError, "seed is given and target holds ids"),
        ({"target": IDS, "seed": None, "offset": 1}, ValueError, "offset is given and target holds ids"),
        (
            {"target": IDS, "seed": None, "threshold_acc": 0.5},
            ValueError,
            "threshold_acc is given and target",
        ),
        ({"threshold_single": 1.5}, ValueError, "threshold_single is 1.5, expected 0 to 1"),
        ({"threshold_acc": np.nan}, ValueError, "threshold_acc is nan, expected 0 to 1"),
        ({"max_depth": -1}, ValueError, "max_depth is -1, expected 0 to 1023"),
        ({"max_depth": 1.5}, TypeError, "max_depth has type float"),
        ({"out": IDS}, TypeError, r"expected a tuple \(tokens, accepted, path\)"),
        ({"out": (IDS, IDS[:, 0], IDS), "max_depth": 2}, ValueError, r"expected max_depth \+ 1 = 3 columns"),
        (
            {"out": (IDS, IDS[:, 0], IDS[:, :2])},
            ValueError,
            r"path has shape \[3, 2\], expected that of tokens",
        ),
    ],
)
def test_bad_arguments(backend, rng, changes, error, message):
    arrays = dict(zip(("parents", "draft_ids", "target"), make_tree(rng, 3, 4, 8), strict=True))
    with pytest.raises(error, match=f"verify_tree: .*{message}"):
        verify(backend, **arrays | {"seed": 0} | changes)


@on(views=True)
def test_an_output_may_not_be_an_input(backend, rng):
    parents, ids, target, counts, path = moved(backend, (*make_greedy_tree(rng, 3, 4), IDS[:, 0], IDS))
    with pytest.raises(ValueError, match="tokens is written, and overlaps draft_ids"):
        kernrt.verify_tree(parents, ids, target, out=(ids, counts, path))
