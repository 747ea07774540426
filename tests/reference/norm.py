import numpy as np


def rmsnorm(x, weight, eps=1e-6, weight_offset=0.0):
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * (weight + weight_offset)


def add_rmsnorm(x, residual, weight, eps=1e-6, weight_offset=0.0):
    total = x.astype(np.float64) + residual.astype(np.float64)
    return rmsnorm(total, weight, eps, weight_offset), total


def layernorm(x, weight, bias=None, eps=1e-5):
    x = x.astype(np.float64)
    standardised = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + eps)
    return standardised * weight.astype(np.float64) + (0 if bias is None else bias.astype(np.float64))
