import numpy as np


def rmsnorm(x, weight, eps=1e-6, weight_offset=0.0):
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * (weight + weight_offset)


def add_rmsnorm(x, residual, weight, eps=1e-6, weight_offset=0.0):
    total = x.astype(np.float64) + residual.astype(np.float64)
    return rmsnorm(total, weight, eps, weight_offset), total
