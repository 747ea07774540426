import math

import numpy as np


def halves(x, interleave=False):
    x = x.astype(np.float64)
    return (x[..., 0::2], x[..., 1::2]) if interleave else np.split(x, 2, axis=-1)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu_and_mul(x):
    gate, up = halves(x)
    return gate * sigmoid(gate) * up


def gelu_and_mul(x, approximate="none"):
    gate, up = halves(x)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        return gate * sigmoid(2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)) * up
    return gate * np.vectorize(math.erfc, otypes=[float])(-gate / math.sqrt(2)) / 2 * up


def clamped_swiglu(x, alpha=1.702, limit=7.0, interleave=False):
    gate, up = halves(x, interleave)
    gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    return (up + 1) * gate * sigmoid(alpha * gate)
