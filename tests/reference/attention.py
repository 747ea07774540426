"""Attention for one request. q is [tokens, qo_heads, dim]; k and v are [keys, kv_heads, dim]."""

import numpy as np


def head_products(a, b):
    """[tokens, qo_heads, m] times [kv_heads, m, n]. Query head h reads KV head h // group."""
    (tokens, qo_heads, m), (kv_heads, _, n) = a.shape, b.shape
    grouped = a.astype(np.float64).swapaxes(0, 1).reshape(kv_heads, qo_heads // kv_heads * tokens, m)
    return (grouped @ b.astype(np.float64)).reshape(qo_heads, tokens, n).swapaxes(0, 1)


def probabilities(q, k, *, causal=False, sm_scale=None):
    """[tokens, qo_heads, keys], and the natural log-sum-exp. A row that sees no key has zeros and -inf."""
    scores = head_products(q, k.transpose(1, 2, 0)) * (sm_scale or q.shape[-1] ** -0.5)
    if causal:
        visible = np.tri(len(q), len(k), len(k) - len(q), dtype=bool)
        scores = np.where(visible[:, None], scores, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min)
    weights = np.exp(scores - peak)
    mass = weights.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights / np.where(mass == 0, 1, mass), (peak + np.log(mass))[..., 0]


def attention(q, k, v, **options):
    p, lse = probabilities(q, k, **options)
    return head_products(p, v.swapaxes(0, 1)), lse
