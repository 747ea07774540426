"""4-bit layouts. A layer is `values [..., K, N]`, and `scales` and `zeros [..., groups, N]`."""

import numpy as np

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _words(nibbles):
    """The last axis, of 8, from the least significant nibble up."""
    shifted = nibbles.astype(np.uint32) << np.arange(0, 32, 4, dtype=np.uint32)
    return np.ascontiguousarray(shifted.sum(-1, dtype=np.uint32)).view(np.int32)


def _eights(values):
    return values.reshape(*values.shape[:-1], values.shape[-1] // 8, 8)


def pack_int4(values):
    *rows, depth = values.shape
    runs = values.reshape(*rows, depth // 32, 4, 4, 2)  # quarter, word, half
    return _words(np.moveaxis(runs, -3, -1).reshape(*rows, depth // 8, 8))


def awq_checkpoint(values, scales, zeros):
    return _words(_eights(values)[..., AWQ_ORDER]), scales, _words(_eights(zeros)[..., AWQ_ORDER])


def gptq_checkpoint(values, scales, zeros, zero_offset=1):
    stored_zeros = (zeros.astype(np.int32) - zero_offset) % 16
    return _words(_eights(values.swapaxes(-1, -2))).swapaxes(-1, -2), scales, _words(_eights(stored_zeros))


def repacked(values, scales, zeros):
    return pack_int4(values.swapaxes(-1, -2)), scales.swapaxes(-1, -2), zeros.swapaxes(-1, -2).astype(np.int8)


def dequantized(values, scales, zeros):
    group = np.arange(values.shape[-2]) * scales.shape[-2] // max(values.shape[-2], 1)
    return (values.astype(np.float64) - zeros[..., group, :]) * scales[..., group, :].astype(np.float64)
