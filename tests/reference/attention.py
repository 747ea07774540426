"""Attention for one request. q is [tokens, qo_heads, dim]; k and v are [keys, kv_heads, dim]."""

import numpy as np

from reference.rope import cos_sin


def head_products(a, b):
    """[tokens, qo_heads, m] times [kv_heads, m, n]. Query head h reads KV head h // group."""
    (tokens, qo_heads, m), (kv_heads, _, n) = a.shape, b.shape
    grouped = a.astype(np.float64).swapaxes(0, 1).reshape(kv_heads, qo_heads // kv_heads * tokens, m)
    return (grouped @ b.astype(np.float64)).reshape(qo_heads, tokens, n).swapaxes(0, 1)


def real(stored, scale):
    """`scale` is one number, or one for each head."""
    return stored.astype(np.float64) * np.reshape(scale, (-1, 1))


def positions(q, k):
    """Of the queries and of the keys. The last query is at the last key."""
    return np.arange(len(k) - len(q), len(k)), np.arange(len(k))


def operands(q, k, *, q_scale=1.0, k_scale=1.0, rope_theta=None, rope_scale=1.0, **_):
    """q and k as they are multiplied."""

    def rotated(x, at):
        cos, sin = np.split(cos_sin(at / rope_scale, x.shape[-1], rope_theta)[:, None], 2, -1)
        low, high = np.split(x, 2, -1)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    both = real(q, q_scale), real(k, k_scale)
    return tuple(map(rotated, both, positions(q, k))) if rope_theta else both


def standard_slopes(heads):
    h, n = np.arange(heads), 1 << (heads.bit_length() - 1)
    return np.exp2(np.where(h < n, -8 * (h + 1), -4 * (2 * (h - n) + 1)) / n)


def alibi_bias(q, k, *, alibi_slopes=None, **_):
    p, j = positions(q, k)
    slopes = standard_slopes(q.shape[1]) if alibi_slopes is None else alibi_slopes
    return slopes[:, None] * (j - p[:, None, None])


def visible(q, k, *, causal=False, window_left=-1, mask=None, block=None, blocks=None, **_):
    """[tokens, keys]. `mask` is bool [tokens, W], and `blocks` is bool [block rows, block columns]."""
    p, j = positions(q, k)
    seen = np.ones((len(q), len(k)), bool)
    if causal:
        seen &= j <= p[:, None]
    if window_left >= 0:
        seen &= p[:, None] - j <= window_left
    if mask is not None and (width := min(mask.shape[1], len(k))):
        seen[:, -width:] &= mask[:, -width:]
    if block:
        seen &= blocks[np.arange(len(q))[:, None] // block[0], j // block[1]]
    return seen


def probabilities(
    q, k, *, sm_scale=None, soft_cap=0.0, alibi=False, sinks=-np.inf, vary=None, softmax=True, **options
):
    """[tokens, qo_heads, keys], and the natural log-sum-exp. A row without keys has zeros and its sink.

    `vary` is a variant's change to the scores, which gives -inf for the keys that it hides.
    """
    queries, keys = operands(q, k, **options)
    scores = head_products(queries, keys.transpose(1, 2, 0)) * (sm_scale or q.shape[-1] ** -0.5)
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    if alibi:
        scores = scores + alibi_bias(q, k, **options)
    scores = np.where(visible(q, k, **options)[:, None], vary(scores) if vary else scores, -np.inf)
    if not softmax:
        return np.where(scores == -np.inf, 0, scores), np.zeros(q.shape[:2])
    sinks = real(np.ones(1), sinks)
    peak = np.maximum(scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min), sinks)
    weights = np.exp(scores - peak)
    mass = weights.sum(-1, keepdims=True) + np.exp(sinks - peak)
    with np.errstate(divide="ignore"):
        return weights / np.where(mass == 0, 1, mass), (peak + np.log(mass))[..., 0]


def attention(q, k, v, *, v_scale=1.0, **options):
    p, lse = probabilities(q, k, **options)
    return head_products(p, real(v, v_scale).swapaxes(0, 1)), lse
