"""What the tests of speculative decoding share: chains, trees, and calls on NumPy arrays."""

import numpy as np

from backends import DTYPES

# Sums of multiples of this are exact in fp32, in any order, so every device draws the reference's token.
GRAIN = 2.0**-22


def moved(backend, value):
    if isinstance(value, tuple):
        return tuple(moved(backend, each) for each in value)
    return backend.array(value) if isinstance(value, np.ndarray) else value


def run(backend, op, *arrays, **options):
    results = op(*moved(backend, arrays), **{name: moved(backend, value) for name, value in options.items()})
    return [backend.numpy(result) for result in results]


def assert_equal(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == np.shape(wanted)
        np.testing.assert_array_equal(result, wanted)


def peaked(rng, ids, vocabulary):
    """A row for each row of `ids`, with from 0.5 to 0.95 of its mass on them and the rest everywhere."""
    rows = rng.random((*ids.shape[:-1], vocabulary), np.float32) ** 4
    share = rng.uniform(0.5, 0.95, (*ids.shape[:-1], 1)).astype(np.float32)
    rows *= (1 - share) / rows.sum(axis=-1, keepdims=True)
    for column in range(ids.shape[-1]):
        at = ids[..., column, None]
        np.put_along_axis(rows, at, np.take_along_axis(rows, at, -1) + share / ids.shape[-1], -1)
    return rows


def in_grains(probs, dtype):
    return (np.round(probs / GRAIN) * GRAIN).astype(DTYPES[dtype])


def make_chain(rng, batch, drafts, vocabulary, dtype="float32"):
    """(draft_probs, draft_ids, target_probs)"""
    ids = rng.integers(0, vocabulary, (batch, drafts + 1, 1), np.int32)
    draft, target = (in_grains(peaked(rng, each, vocabulary), dtype) for each in (ids[:, :-1], ids))
    return draft, ids[:, :-1, 0].copy(), target


def make_parents(rng, batch, nodes, padding=0.05):
    """Some trees are bushy and some deep."""
    reach = rng.integers(1, nodes + 1, (batch, 1))
    parents = np.arange(nodes) - 1 - rng.integers(0, np.clip(np.arange(nodes), 1, reach))
    return np.where(rng.random((batch, nodes)) < padding, -1, parents).astype(np.int32)


def make_tree(rng, batch, nodes, vocabulary, dtype="float32"):
    """(parents, draft_ids, target_probs). Siblings often share a token, and a few nodes have none."""
    likely = rng.integers(0, vocabulary, (batch, 1, 3), np.int32)
    ids = np.take_along_axis(likely[:, 0], rng.integers(0, 3, (batch, nodes)), 1)
    ids[rng.random(ids.shape) < 0.05] = -1
    target = in_grains(peaked(rng, likely.repeat(nodes, axis=1), vocabulary), dtype)
    return make_parents(rng, batch, nodes), ids, target


def make_greedy_tree(rng, batch, nodes):
    """(parents, draft_ids, target_ids)"""
    ids, target = rng.integers(0, 2, (2, batch, nodes), np.int32) * (2**31 - 1)
    for each in (ids, target):
        each[rng.random(ids.shape) < 0.05] = -1
    return make_parents(rng, batch, nodes), ids, target


def draw_from(rng, probs):
    sums = probs.cumsum(axis=-1, dtype=np.float64)
    return (sums <= rng.random((*probs.shape[:-1], 1)) * sums[..., -1:]).sum(axis=-1).astype(np.int32)


class Language:
    """Four tokens, each with its own distribution of the next. A text starts after token 0."""

    TARGET = np.float32([[4, 3, 0, 1], [1, 1, 5, 1], [2, 2, 2, 2], [0, 6, 1, 1]]) / 8
    DRAFT = np.float32([[1, 4, 2, 1], [4, 0, 3, 1], [2, 2, 2, 2], [3, 3, 1, 1]]) / 8
    # Of the first three tokens.
    JOINT = TARGET[0, :, None, None] * TARGET[:, :, None] * TARGET[None]

    @classmethod
    def outcomes(cls, rng, tokens):
        """Indices into JOINT. The target itself goes on from where a request's tokens end."""
        text = tokens[:, :3].copy()
        for at in (1, 2):
            text[:, at] = np.where(text[:, at] < 0, draw_from(rng, cls.TARGET[text[:, at - 1]]), text[:, at])
        return np.ravel_multi_index(text.T, cls.JOINT.shape)
