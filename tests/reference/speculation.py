"""Speculative decoding, one request at a time."""

import numpy as np

from reference.sampling import WORD, philox

BLOCK = 1024


def uniforms_of(request, seed, offset, rows):
    """Four for the last token's draw, and four for each row of the target."""
    stream = request if np.size(seed) == 1 else 0
    seed, offset = (np.ravel(each).tolist()[request if np.size(each) > 1 else 0] for each in (seed, offset))
    high, low = divmod(offset % WORD**2, WORD)
    uniforms = (philox(seed % WORD**2, (2**31 + np.arange(rows + 1), stream, low, high)) + 0.5) / WORD
    return uniforms[0], uniforms[1:]


def cleaned(probs):
    return np.clip(np.nan_to_num(probs.astype(np.float64)), 0, 1)


def draw(left, whole, uniforms):
    def pick(weights, uniform):
        return int(np.searchsorted(weights.cumsum(), uniform * weights.sum(), side="right"))

    weights = left if left.any() else whole
    if not weights.any():
        return -1
    first = BLOCK * pick(np.add.reduceat(weights, np.arange(0, weights.size, BLOCK)), uniforms[0])
    return first + pick(weights[first : first + BLOCK], uniforms[1])


def padded(rows, width):
    return np.array([row + [-1] * (width - len(row)) for row in rows]).reshape(-1, width)


def verify_chain(draft_probs, draft_ids, target_probs, seed, offset=0):
    """(tokens, accepted, passed)"""
    tokens, accepted, passed = [], [], []
    for request, ids in enumerate(draft_ids.tolist()):
        target, ids = cleaned(target_probs[request]), ids[: [*ids, -1].index(-1)]
        draft = np.zeros_like(target)
        if draft_probs is None:
            draft[np.arange(len(ids)), ids] = 1
        else:
            draft[: len(ids)] = cleaned(draft_probs[request, : len(ids)])
        last, tests = uniforms_of(request, seed, offset, len(target))
        passes = [tests[at] * draft[at, token] < target[at, token] for at, token in enumerate(ids)]
        count = [*(each[0] for each in passes), False].index(False)
        left = np.maximum(target[count] - draft[count], 0)
        tokens.append([*ids[:count], draw(left, target[count], last)])
        accepted.append(count)
        passed.append(count + sum(each[1] for each in passes[count:]))
    return padded(tokens, target_probs.shape[1]), np.array(accepted), np.array(passed)


def lineage(parents, node):
    """From the root to `node`, or empty if it is padding."""
    path = [node]
    while path[0] > 0:
        path.insert(0, int(parents[path[0]]))
    return path if path[0] == 0 else []


def parents_from_eagle(parent_list, selected, top_k):
    def parent(candidate, groups, candidates):
        if candidate < top_k:
            return -1 if candidate == -1 else 0
        above = groups[candidate // top_k]
        return 1 + candidates.index(above) if above != -1 and above in candidates else -1

    rows = zip(parent_list.tolist(), selected.tolist(), strict=True)
    return np.array([[-1, *(parent(each, groups, row) for each in row)] for groups, row in rows])


def build_tree(parents, prefix_lens):
    """(parents, positions, mask)"""
    batch, nodes = parents.shape
    paths = [lineage(row, node) for row in parents for node in range(nodes)]
    mask = np.array([np.isin(np.arange(nodes), path) for path in paths])
    lengths = mask.sum(axis=1)
    positions = np.where(lengths > 0, np.repeat(prefix_lens, nodes) + lengths - 1, -1)
    return np.where(lengths.reshape(batch, nodes) > 0, parents, -1), positions, mask


def verify_tree(
    parents, draft_ids, target, seed=0, offset=0, threshold_single=1, threshold_acc=1, max_depth=None
):
    """(tokens, accepted, path)"""
    width = parents.shape[1] if max_depth is None else max_depth + 1
    tokens, paths = [], []
    for request, ids in enumerate(draft_ids.tolist()):
        last, tests = uniforms_of(request, seed, offset, len(ids))
        path, node = [], 0
        while node is not None:
            path.append(node)
            children = np.flatnonzero((parents[request] == node) & (draft_ids[request] != -1)).tolist()
            row, uniform, node, running_sum = target[request, node], tests[node, 0], None, 0
            left = cleaned(row)
            for child in children if len(path) < width else []:
                if target.ndim == 2:
                    passes = ids[child] == row
                else:
                    chance, left[ids[child]] = left[ids[child]], 0
                    running_sum += chance
                    passes = chance > 0 and (
                        uniform * threshold_acc < running_sum or chance >= threshold_single
                    )
                if passes:
                    node = child
                    break
        token = int(row) if target.ndim == 2 else draw(left, cleaned(row), last)
        tokens.append([*(ids[node] for node in path[1:]), token])
        paths.append(path)
    return padded(tokens, width), np.array([len(path) - 1 for path in paths]), padded(paths, width)
