import numpy as np


def merge_states(out_a, lse_a, out_b, lse_b):
    lse = np.logaddexp(lse_a.astype(np.float64), lse_b.astype(np.float64))
    out = np.zeros(out_a.shape)
    for part, part_lse in ((out_a, lse_a), (out_b, lse_b)):
        seen = part_lse > -np.inf
        out[seen] += np.exp(part_lse[seen] - lse[seen])[:, None] * part[seen].astype(np.float64)
    return out, lse


def merge_stack(outs, lses, axis):
    axis %= lses.ndim
    outs, lses = np.moveaxis(outs, axis, 0), np.moveaxis(lses, axis, 0)
    merged = np.zeros(outs.shape[1:]), np.full(lses.shape[1:], -np.inf)
    for state in zip(outs, lses, strict=True):
        merged = merge_states(*merged, *state)
    return merged
