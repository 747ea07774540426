from itertools import pairwise

import numpy as np


def apply_token_bitmask(logits, bitmask, indices=None):
    tokens = np.arange(min(logits.shape[-1], 32 * bitmask.shape[-1]))
    allowed = bitmask.astype(np.int64)[..., tokens // 32] >> tokens % 32 & 1
    rows = ... if indices is None else indices[indices != -1]
    masked = logits.copy()
    covered = masked[..., : len(tokens)]
    covered[rows] = np.where(allowed[rows], covered[rows], logits.dtype.type(-np.inf))
    return masked


def segment_packbits(x, indptr, bitorder="big"):
    segments = [np.packbits(x[begin:end], bitorder=bitorder) for begin, end in pairwise(indptr)]
    packed_indptr = np.cumsum([0, *map(len, segments)])
    spare = np.zeros((len(x) + 7 * len(segments)) // 8 - packed_indptr[-1], np.uint8)
    return np.concatenate([*segments, spare]), packed_indptr
