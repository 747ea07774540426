"""Pearson's test that draws follow a distribution."""

import numpy as np

# A correct sampler fails once in a thousand seeds: this is the normal distribution's 99.9th percentile.
NORMAL_QUANTILE = 3.0902
# Below this the statistic is far from its limiting distribution, so rarer outcomes are pooled.
LEAST_EXPECTED = 5.0


def critical_value(degrees):
    """Chi-squared's 99.9th percentile, by Wilson and Hilferty's cube, which is within 4%."""
    spread = 2 / (9 * degrees)
    return degrees * (1 - spread + NORMAL_QUANTILE * spread**0.5) ** 3


def assert_distributed(outcomes, weights):
    """`outcomes` are flat indices into `weights`, which need not sum to 1. None may have weight 0."""
    outcomes, weights = np.ravel(outcomes), np.ravel(weights).astype(np.float64)
    assert 0 <= outcomes.min() <= outcomes.max() < weights.size
    counts, expected = np.bincount(outcomes, minlength=weights.size), outcomes.size * weights / weights.sum()
    assert not counts[weights == 0].any(), f"drew {np.flatnonzero(counts * (weights == 0))}, of weight 0"

    order = np.argsort(expected)
    counts, expected = counts[order], expected[order]
    pooled = max(
        np.searchsorted(expected, LEAST_EXPECTED), np.searchsorted(expected.cumsum(), LEAST_EXPECTED) + 1
    )
    counts, expected = (np.append(cells[:pooled].sum(), cells[pooled:]) for cells in (counts, expected))
    assert counts.size > 1, "too few draws, or a single outcome"
    statistic, limit = ((counts - expected) ** 2 / expected).sum(), critical_value(counts.size - 1)
    assert statistic < limit, (
        f"chi-squared is {statistic:.1f} over {counts.size} cells, expected under {limit:.1f}"
    )
