import numpy as np


def cos_sin(positions, rotary_dim, theta=1e4):
    angles = positions[..., None] * theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=-1)


def rope(x, positions, rotations, interleave=False):
    """`x` is [..., heads, dim], and `rotations` holds each token's row of cosines and sines."""
    cos, sin = np.split(rotations.astype(np.float64)[..., None, :], 2, axis=-1)
    pairs = np.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleave else (pairs, pairs + len(pairs))
    x = x.astype(np.float64)
    out = x.copy()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return np.where(positions[..., None, None] == -1, x, out)
