"""Matrix products in float64. A 4-bit weight is given unpacked, as uint8."""

import numpy as np


def gemm(a, b, c=None, alpha=1.0, beta=0.0):
    product = alpha * (a.astype(np.float64) @ b.astype(np.float64))
    return product if beta == 0 else product + beta * c.astype(np.float64)


def spread(factors, shape, block=None):
    """The factors of an operand of `shape`, in a form that broadcasts to it."""
    factors = np.asarray(factors).astype(np.float64)
    factors = factors.reshape((factors.shape + (1,) * len(shape))[: len(shape)])
    for axis in range(-min(len(shape), 2), 0):
        if block and factors.shape[axis] not in (1, shape[axis]):
            factors = factors.take(np.arange(shape[axis]) // block[axis], axis)
    return factors


def dequantized(x, weight, x_scale=1.0, weight_scale=1.0, weight_zero=8, block=None):
    """The real `x` and `weight`."""
    real_x = x.astype(np.float64) * spread(x_scale, x.shape, block)
    scales = spread(weight_scale, weight.shape, block)
    if weight.dtype != np.uint8:
        return real_x, weight.astype(np.float64) * scales
    real_weight = (weight - spread(weight_zero, weight.shape, block)) * scales
    return real_x, real_weight.astype(x.dtype).astype(np.float64)


def linear(x, weight, bias=None):
    product = x @ weight.swapaxes(-1, -2)
    if bias is None:
        return product
    return product + (bias[:, None] if bias.ndim == 2 else bias)


def grouped_linear(x, weights, indptr, weight_indices=None, bias=None):
    out = np.zeros((len(x), weights.shape[1]))
    for group, index in enumerate(range(len(weights)) if weight_indices is None else weight_indices):
        rows = slice(indptr[group], indptr[group + 1])
        if 0 <= index < len(weights):
            own_bias = None if bias is None else np.broadcast_to(bias, weights.shape[:2])[index]
            out[rows] = linear(x[rows], weights[index], own_bias)
        elif index != -1:
            out[rows] = np.nan
    return out
