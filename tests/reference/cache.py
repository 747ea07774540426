import ml_dtypes
import numpy as np


def quantise(rows, scale, dtype):
    """What a cache of `dtype` holds of `[..., heads, dim]`. The quotient is rounded to fp32 first."""
    scale, limits = np.float32(scale).astype(np.float64).reshape(-1, 1), ml_dtypes.finfo(dtype)
    with np.errstate(divide="ignore", invalid="ignore"):
        rows = rows.astype(np.float64)
        quotient = np.where((scale == 0) & ~np.isnan(rows), 0, rows / scale)
    quotient = np.clip(quotient, float(limits.min), float(limits.max)).astype(np.float32).astype(np.float64)
    unit = np.ldexp(1.0, np.maximum(np.frexp(quotient)[1] - 1, limits.minexp) - limits.nmant)
    return np.rint(quotient / unit) * unit


def append(rows, cache, slots, layout="NHD"):
    """One of the two caches, after `rows` are appended to it."""
    cache = cache.astype(np.float64)
    by_token = cache.swapaxes(1, 2) if layout == "HND" else cache
    pages, offsets = np.divmod(slots[slots != -1], by_token.shape[1])
    by_token[pages, offsets] = rows[slots != -1].astype(np.float64)
    return cache
