import numpy as np


def frequencies(
    rotary_dim, theta=1e4, rope_scale=1.0, original_context=None, low_freq_factor=1.0, high_freq_factor=4.0
):
    """In radians a position."""
    plain, kept = theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim), 0
    if original_context is not None:
        kept = np.interp(plain * original_context / (2 * np.pi), [low_freq_factor, high_freq_factor], [0, 1])
    return kept * plain + (1 - kept) * plain / rope_scale


def cos_sin(positions, rotary_dim, theta=1e4, **scaling):
    angles = positions[..., None] * frequencies(rotary_dim, theta, **scaling)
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
