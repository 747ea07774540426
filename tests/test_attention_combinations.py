"""Seeded random combinations of all of attention's options. KERNRT_TEST_BATCHES scales their number."""

import os
from itertools import pairwise

import numpy as np
import pytest

from attention_batches import E4M3, E5M2, Batch
from attention_paths import each_kernel

COUNT = int(os.environ.get("KERNRT_TEST_BATCHES", "8"))


def random_prefixes(rng, kv_lens):
    """Groups of any sizes, which nest only by chance."""
    levels, groups = rng.integers(1, 4, 2)
    inner = np.sort(rng.integers(0, len(kv_lens) + 1, (levels, groups - 1)))
    indptr = np.hstack([np.zeros((levels, 1), int), inner, np.full((levels, 1), len(kv_lens))])
    most = [[min(kv_lens[first:end], default=0) for first, end in pairwise(ends)] for ends in indptr]
    return indptr, np.minimum(most, np.multiply(most, rng.uniform(0, 1.3, (levels, groups))).astype(int))


def random_batch(seed, single=False):
    """A batch, and the arguments of its `plan`."""
    rng = np.random.default_rng([seed, single])

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def chance(probability):
        return bool(rng.random() < probability)

    def lengths(count, most):
        skewed = np.exp(rng.uniform(0, np.log(most + 2), count)).astype(int) - 1
        return np.where(rng.random(count) < 0.5, skewed, rng.integers(0, most + 1, count))

    def head_size():
        return one_of(64, 128, 128, 256, 8 * int(rng.integers(1, 33)))

    count, kv_heads, group = 1 if single else one_of(1, 2, 5, 9), one_of(1, 2, 3), one_of(1, 2, 4, 5, 8, 17)
    structure = one_of(None, None, "blocks", None if single else "prefixes")
    head_dim, wide = 512 if chance(0.05) else head_size(), one_of("float16", "bfloat16")
    fp8 = one_of(E4M3, E4M3, E5M2)
    options = one_of(
        *[{"dtype": wide}] * 2, {"dtype": wide, "kv_dtype": fp8}, {"dtype": fp8, "out_dtype": wide}
    )
    for probability, option in [
        (0.4, {"window_left": int(lengths(1, 600)[0])}),
        (0.2, {"soft_cap": one_of(1.5, 30.0)}),
        (0.2, {"alibi": True}),
        (0.2, {"rope_theta": one_of(100.0, 5e5), "rope_scale": one_of(1.0, 8.0)}),
        (0.2 * (structure != "prefixes"), {"batch_invariant": True}),
        (0.2, {"head_dim_v": head_size()}),
    ]:
        options |= option if chance(probability) else {}
    batch = Batch(
        lengths(count, one_of(40, 400, 1200)) + one_of(0, 100) * (structure == "prefixes"),
        one_of(None, lengths(count, 4), lengths(count, 200 // group)),
        heads=(kv_heads * group, kv_heads),
        head_dim=head_dim,
        causal=chance(0.6),
        sm_scale=one_of(None, 3 * head_dim**-0.5),
        form="packed" if single else one_of("rows", "csr", "packed"),
        page_size=one_of(1, 3, 8, 16, 16, 24, 64, 256),
        layout=one_of("NHD", "HND"),
        padding=0 if single else one_of(0, 0, 5),
        seed=seed,
        **options,
    ).with_scales(*(one_of(None, None, "number", "one", "heads") for _ in "qkv"))
    if chance(0.3):
        batch.with_sinks(one_of("float32", "float16", "bfloat16"))
    if "alibi" in options and chance(0.5):
        batch.with_slopes()
    if chance(0.25):
        batch.with_mask(1 + int(lengths(1, 1300)[0]), packed=chance(0.5), density=one_of(0.05, 0.7))
    if structure == "blocks":
        batch.with_blocks((one_of(1, 3, 16, 64), one_of(1, 7, 16, 64, 128)), density=one_of(0.1, 0.6))
    if structure == "prefixes":
        batch.with_prefixes(*random_prefixes(rng, batch.kv_lens))
    tuning = {"ctas": one_of(0, 0, 3, 17), "heads_per_cta": one_of(0, 1, 2), "cluster": one_of(0, 0, -1, 4)}
    return batch, {"promises": chance(0.5), **tuning}


@each_kernel
@pytest.mark.parametrize("seed", range(20 * COUNT))
def test_on_each_kernel(kernels, seed):
    batch, planning = random_batch(seed)
    kernels.verify(batch, **planning)


@pytest.mark.parametrize("seed", range(COUNT))
def test_from_each_framework(backend, seed):
    batch, planning = random_batch(10**6 + seed)
    batch.verify(backend, **planning)


@pytest.mark.parametrize("seed", range(3 * COUNT))
def test_without_a_plan(backend, seed):
    random_batch(seed, single=True)[0].verify_unplanned(backend)
