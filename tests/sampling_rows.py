"""Rows and filters that between them take every path through the sampling kernels."""

import numpy as np

from backends import DTYPES


def make_logits(rng, vocabulary, dtype="float32"):
    """Wide, peaked, nearly flat around 0 and around 10, mostly masked, of few values, and equal."""
    rows = rng.standard_normal((8, vocabulary)) * np.array([[3], [2], [0.01], [0.01], [1], [1], [0], [1]])
    rows[1, rng.integers(0, vocabulary, 5)] = 20 + rng.standard_normal(5)
    rows[3] += 10
    rows[4, 1:][rng.random(vocabulary - 1) < 0.97] = -np.inf
    rows[4, 3::11] = np.nan
    rows[5] = rows[5].round()
    rows[7] = np.sort(rows[7]) - 30
    return rows.astype(DTYPES[dtype])


def make_probs(rng, vocabulary, dtype="float32"):
    """Scaled to a greatest of 1, which keeps float16 from losing them."""
    logits = make_logits(rng, vocabulary)
    return np.exp(logits - np.nanmax(logits, -1, keepdims=True)).astype(DTYPES[dtype])


FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 50, "top_p": 0.9},
    {"top_k": 700, "top_p": 0.95, "min_p": 0.01},
    {"top_k": 9000, "top_p": 0.8},
    {"top_k": 300, "top_p": 0.3, "joint": True},
    {"top_p": 0.9},
    {"top_p": 0.4},
    {"top_p": 0.01},
    {"top_p": 0.0},
    {"min_p": 0.2},
    {"top_p": 0.999, "min_p": 0.98},
]


def filters_by_row(rng, rows):
    """A random mix, with rows that have none."""
    return {
        "top_k": rng.choice([0, 0, -1, 1, 7, 50, 400, 6000, 2**30], rows).astype(np.int32),
        "top_p": rng.choice([1, 1, 0.95, 0.5, 0.05], rows).astype(np.float32),
        "min_p": rng.choice([0, 0, 0.001, 0.3], rows).astype(np.float32),
    }


def options_of(row, options):
    return {
        name: value.flat[row % value.size].item() if isinstance(value, np.ndarray) else value
        for name, value in options.items()
    }


def moved(backend, options):
    return {
        name: backend.array(value) if isinstance(value, np.ndarray) else value
        for name, value in options.items()
    }
