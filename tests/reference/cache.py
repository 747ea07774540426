import numpy as np


def append(rows, cache, slots, layout="NHD"):
    """One of the two caches, after `rows` are appended to it."""
    cache = cache.astype(np.float64)
    by_token = cache.swapaxes(1, 2) if layout == "HND" else cache
    pages, offsets = np.divmod(slots[slots != -1], by_token.shape[1])
    by_token[pages, offsets] = rows[slots != -1].astype(np.float64)
    return cache
