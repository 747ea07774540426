"""Latent attention for one request. Queries are [tokens, heads, dim], and keys [keys, dim]."""

import numpy as np


def mla(q_nope, q_pe, latent, k_pe, *, sm_scale, causal=True, kv_scale=1.0):
    """The output and the natural log-sum-exp. A row without keys has zeros and -inf."""
    (tokens, heads, _), keys = q_nope.shape, len(latent)
    q_nope, q_pe = (
        each.astype(np.float64).reshape(tokens * heads, each.shape[-1]) for each in (q_nope, q_pe)
    )
    latent, k_pe = (each.astype(np.float64) * kv_scale for each in (latent, k_pe))
    scores = sm_scale * (q_nope @ latent.T + q_pe @ k_pe.T)
    if causal:
        positions = np.arange(keys - tokens, keys).repeat(heads)
        scores[np.arange(keys) > positions[:, None]] = -np.inf
    peak = scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min)
    weights = np.exp(scores - peak)
    mass = weights.sum(-1, keepdims=True)
    out = weights @ latent / np.where(mass == 0, 1, mass)
    with np.errstate(divide="ignore"):
        return out.reshape(tokens, heads, latent.shape[-1]), (peak + np.log(mass)).reshape(tokens, heads)
