import numpy as np
import pytest

import kernrt
from backends import ROUNDING, normal, on
from drafts import assert_equal, make_parents, moved, run
from reference import speculation as reference
from row_checks import Padded


def build(backend, *arrays, **options):
    return run(backend, kernrt.build_tree, *arrays, **options)


def packed_bits(mask):
    return np.packbits(mask, axis=1, bitorder="little")


def make_eagle(rng, batch, top_k, depth, nodes):
    """(parent_list, selected_index): each level expands its best candidates, and the best of all are kept."""
    scores = rng.random((batch, top_k))
    all_scores, groups, first = [scores], [np.full((batch, 1), -1)], 0
    for _ in range(depth - 1):
        best = np.argsort(-scores)[:, :top_k]
        groups.append(first + best)
        first += scores.shape[1]
        scores = np.take_along_axis(scores, best, 1).repeat(top_k, 1) * rng.random((batch, top_k**2))
        all_scores.append(scores)
    return np.hstack(groups), np.sort(np.argsort(-np.hstack(all_scores))[:, : nodes - 1])


def test_a_worked_example(backend):
    """Candidates 0 and 1 hang from the root, 2 and 3 from 1, and 4 and 5 from 0."""
    results = build(
        backend, np.int32([[-1, 1, 0]]), np.int32([10]), selected=np.int32([[0, 1, 3, 4]]), top_k=2
    )
    mask = [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [1, 0, 1, 1, 0], [1, 1, 0, 0, 1]]
    assert [result.dtype for result in results] == [np.int32, np.int32, np.bool_]
    assert_equal(results, [[[-1, 0, 0, 2, 1]], [10, 11, 11, 12, 12], mask])


@pytest.mark.parametrize(
    ("batch", "nodes"), [(3, 1), (20, 8), pytest.param(6, 45, marks=pytest.mark.sanitizer), (1, 1024)]
)
def test_from_parents(backend, rng, batch, nodes):
    arrays = make_parents(rng, batch, nodes, padding=2 / nodes), rng.integers(0, 9000, batch)
    parents, positions, mask = reference.build_tree(*arrays)
    assert_equal(build(backend, *arrays), [parents, positions, mask])
    assert_equal(build(backend, *arrays, packed=True), [parents, positions, packed_bits(mask)])


@pytest.mark.parametrize(
    ("top_k", "depth", "nodes"),
    [(1, 3, 4), (4, 1, 4), (4, 1, 1), pytest.param(8, 5, 64, marks=pytest.mark.sanitizer), (10, 6, 300)],
)
def test_from_eagle(backend, rng, top_k, depth, nodes):
    (parent_list, selected), lens = make_eagle(rng, 5, top_k, depth, nodes), np.arange(5, dtype=np.int32)
    expected = reference.build_tree(reference.parents_from_eagle(parent_list, selected, top_k), lens)
    assert (expected[1] >= 0).all()
    assert_equal(build(backend, parent_list, lens, selected=selected, top_k=top_k), expected)
    if depth == 1:
        assert_equal(build(backend, parent_list[:, :0], lens, selected=selected, top_k=top_k), expected)


def test_a_candidate_without_its_parent_is_padding(backend):
    parent_list, selected = np.int32([[-1, 1, 0, 2, -1]]), np.int32([[0, -1, 2, 4, 6, 8]])
    parents, positions, _ = build(backend, parent_list, np.int32([0]), selected=selected, top_k=2)
    assert_equal([parents, positions], [[[-1, 0, -1, -1, 1, -1, -1]], [0, 1, -1, -1, 2, -1, -1]])


@pytest.mark.parametrize("packed", [False, True])
def test_the_mask_makes_each_node_attend_as_its_path_alone(backend, rng, packed):
    nodes, prefix_lens = 11, np.int32([20, 0, 70])
    parents, kv_lens = make_parents(rng, 3, nodes, padding=0), prefix_lens + nodes
    q = normal(rng, (3 * nodes, 4, 64), "float16")
    k, v = normal(rng, (2, kv_lens.sum(), 2, 64), "float16")
    attention = kernrt.Attention(num_qo_heads=4, num_kv_heads=2, head_dim=64, dtype="float16", causal=True)

    *_, mask = kernrt.build_tree(*moved(backend, (parents, prefix_lens)), packed=packed)
    qo_indptr = backend.array(np.arange(4, dtype=np.int32) * nodes)
    plan = attention.plan(backend.array(kv_lens), qo_indptr=qo_indptr, max_tokens=len(q))
    together = plan.run(*moved(backend, (q, k, v)), mask=mask, mask_width=nodes if packed else None)

    paths = [
        start + np.append(np.arange(prefix_len), prefix_len + np.array(reference.lineage(tree, node)))
        for start, prefix_len, tree in zip(kv_lens.cumsum() - kv_lens, prefix_lens, parents, strict=True)
        for node in range(nodes)
    ]
    keys, plan = np.concatenate(paths), attention.plan(backend.array(np.int32([len(path) for path in paths])))
    alone = plan.run(*moved(backend, (q, k[keys], v[keys])))
    # Each side rounds its softmax weights and its result.
    bound = 4 * ROUNDING["float16"] * float(np.abs(v).max())
    np.testing.assert_allclose(backend.float64(together), backend.float64(alone), rtol=0, atol=bound)


@on(views=True)
@pytest.mark.parametrize(("one", "other"), [(np.int32, np.int64), (np.int64, np.int32)])
def test_views(backend, rng, one, other):
    (parent_list, selected), lens = make_eagle(rng, 5, 3, 4, 13), rng.integers(0, 99, (5, 2)).astype(other)
    out = [Padded(backend, np.full(shape, 9, dtype)) for shape, dtype in [((5, 13), one), (65, other)]]
    out.append(Padded(backend, np.full((65, 2), 255, np.uint8), 1))
    kernrt.build_tree(
        backend.array(parent_list.T.astype(one)).T,
        backend.array(lens)[:, 1],
        selected=Padded(backend, selected.astype(other)).view,
        top_k=3,
        packed=True,
        out=tuple(each.view for each in out),
    )
    *expected, mask = reference.build_tree(reference.parents_from_eagle(parent_list, selected, 3), lens[:, 1])
    assert_equal([each.read() for each in out], [*expected, packed_bits(mask)])


def test_empty(backend):
    results = build(backend, np.zeros((0, 5), np.int32), np.int32([]))
    assert [result.shape for result in results] == [(0, 5), (0,), (0, 5)]


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("eagle", "name", "at", "bad", "message"),
    [
        (False, "parents", (1, 0), 0, r"parents\[1, 0\] is 0, expected -1 for the root"),
        (False, "parents", (1, 1), 3, r"parents\[1, 1\] is 3, expected an earlier node"),
        (False, "parents", (1, 2), -2, r"parents\[1, 2\] is -2, expected an earlier node"),
        (False, "prefix_lens", 1, -1, r"prefix_lens\[1\] is -1, expected 0 to 2147483644"),
        (False, "prefix_lens", 1, 2**31 - 3, r"prefix_lens\[1\] is 2147483645, expected 0 to 2147483644"),
        (True, "selected", (1, 2), 3, r"selected\[1, 2\] is 3, expected -1 to 2"),
        (True, "selected", (1, 0), -2, r"selected\[1, 0\] is -2, expected -1 to 2"),
        (True, "parents", (1, 1), 2, r"selected\[1, 1\] has its parent at selected\[1, 2\]"),
    ],
)
def test_bad_values(backend, eagle, name, at, bad, message):
    """Each tree is a chain, so a later parent makes a cycle."""
    arguments = {"parents": np.int32([[-1, 0, 1, 2]] * 3), "prefix_lens": np.int32([4, 5, 6])}
    parents, positions, mask = reference.build_tree(**arguments)
    if eagle:
        arguments |= {
            "parents": np.int32([[-1, 0, 1]] * 3),
            "selected": np.int32([[0, 1, 2]] * 3),
            "top_k": 1,
        }
    arguments[name][at] = bad
    if backend.on_gpu:
        parents[1], positions[4:8], mask[4:8] = -1, -1, False
        assert_equal(build(backend, **arguments), [parents, positions, mask])
    else:
        with backend.raises_for_bad_values(f"build_tree: {message}"):
            build(backend, **arguments)


INDICES = np.zeros((3, 4), np.int32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"parents": INDICES[0]}, ValueError, r"parents has shape \[4\], expected \[batch, nodes\]"),
        ({"parents": np.zeros((3, 10**6), np.int32)}, ValueError, "with 1 to 1024 columns"),
        ({"parents": INDICES.astype(np.float32)}, TypeError, "parents has dtype float32"),
        ({"prefix_lens": INDICES[0]}, ValueError, r"prefix_lens has shape \[4\], expected \[batch\] = \[3\]"),
        ({"selected": INDICES}, ValueError, "selected is given without top_k"),
        ({"top_k": 2}, ValueError, "top_k is given without selected"),
        ({"selected": INDICES, "top_k": 0}, ValueError, "top_k is 0, expected 1 to"),
        ({"selected": INDICES[:2], "top_k": 2}, ValueError, r"parents has shape \[3, 4\]"),
        (
            {"out": (INDICES, INDICES.ravel(), np.zeros((12, 1), np.uint8))},
            TypeError,
            "expected bool with packed",
        ),
        (
            {"out": (INDICES, INDICES.ravel(), np.zeros((12, 3), bool))},
            ValueError,
            r"mask has shape \[12, 3\]",
        ),
        ({"out": (INDICES, INDICES, np.zeros((12, 4), bool))}, ValueError, r"positions has shape \[3, 4\]"),
    ],
)
def test_bad_arguments(backend, changes, error, message):
    with pytest.raises(error, match=f"build_tree: .*{message}"):
        build(backend, **{"parents": INDICES - 1, "prefix_lens": INDICES[:, 0]} | changes)
