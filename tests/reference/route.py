import numpy as np


def scores_of(logits, scoring):
    logits = logits.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        if scoring == "sigmoid":
            return 1 / (1 + np.exp(-logits))
        powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def best_first(values):
    """NaN leads, and the lower index among equals."""
    return np.lexsort((-values, ~np.isnan(values)))


def group_scores(biased, num_groups):
    groups = biased.reshape(*biased.shape[:-1], num_groups, biased.shape[-1] // num_groups)
    return np.sort(groups)[..., -2:].sum(-1)


def moe_route(
    logits, top_k, *, scoring="softmax", renormalize=False, bias=None, num_groups=1, top_groups=1, scale=1.0
):
    scores = scores_of(logits, scoring)
    biased = scores if bias is None else scores + bias.astype(np.float64)
    is_kept = best_first(group_scores(biased, num_groups)).argsort() < top_groups
    is_candidate = is_kept.repeat(logits.shape[-1] // num_groups, -1)
    order = best_first(logits.astype(np.float64) if bias is None else biased)
    candidates_first = np.argsort(~np.take_along_axis(is_candidate, order, -1), kind="stable")
    ids = np.take_along_axis(order, candidates_first[..., :top_k], -1)
    weights = np.take_along_axis(scores, ids, -1)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdims=True) + 1e-20)
    return weights * scale, ids.astype(np.int32)
