"""One layer's decode step, as an engine writes it, for the tests of compilers and transforms."""

import re

import numpy as np

import kernrt
from attention_batches import Batch
from backends import FP8_DTYPES, normal

ATTENTION = kernrt.Attention(num_qo_heads=8, num_kv_heads=2, head_dim=128, dtype="bfloat16", causal=True)
CACHE_SHAPE = (64, 16, 2, 128)


def step(qkv, weight, k_cache, v_cache, slots, positions, kv_lens, page_table):
    plan = ATTENTION.plan(kv_lens)
    qkv = kernrt.rmsnorm(qkv, weight)
    q, k = kernrt.rope(qkv[:, :8], qkv[:, 8:10], positions)
    k_cache, v_cache = kernrt.append_kv(k, qkv[:, 10:], k_cache, v_cache, slots)
    return plan.run(q, k_cache, v_cache, page_table), k_cache, v_cache


def step_inputs(kv_lens):
    """Lengths are 1 to 128. Only the shapes that count requests depend on them."""
    rng, batch = np.random.default_rng(sum(kv_lens)), Batch(kv_lens)
    paged, positions = batch.inputs(pages=CACHE_SHAPE[0], width=8), batch.kv_lens - 1
    slots = paged["page_table"][np.arange(len(kv_lens)), positions // 16] * 16 + positions % 16
    # A step that attends before it appends, or to a stale copy of the cache, gives NaN.
    paged["v"].reshape(-1, 2, 128)[slots] = np.nan
    return {
        "qkv": normal(rng, (len(kv_lens), 12, 128), "bfloat16"),
        "weight": normal(rng, 128, "bfloat16"),
        "k_cache": paged["k"],
        "v_cache": paged["v"],
        "slots": slots,
        "positions": positions,
        "kv_lens": batch.kv_lens,
        "page_table": paged["page_table"],
    }


def assert_same(backend, results, expected):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(backend.float64(got), backend.float64(wanted))


def assert_equals_eager(backend, results, kv_lens):
    assert np.isfinite(backend.float64(results[0])).all()
    assert_same(backend, results, step(*map(backend.array, step_inputs(kv_lens).values())))


def assert_xla_copies_no_cache(text):
    """`text` is that of a compiled step."""
    producers = re.findall(rf"= bf16\[{','.join(map(str, CACHE_SHAPE))}\]\S* ([\w-]+)\(", text)
    assert set(producers) - {"bitcast"} == {"parameter", "get-tuple-element"}


def fp8_step(page_indptr, last_page_len, page_table, qo_indptr, parts, lses, k_cache, v_cache, scales):
    """The ops that `step` leaves out: it merges a stack, and appends the result to FP8 caches."""
    kv_lens = kernrt.kv_lens_from_pages(page_indptr, last_page_len, page_size=4)
    k, _ = kernrt.merge_states(parts, lses, axis=1)
    _, positions, slots = kernrt.locate_tokens(
        kv_lens, page_table, page_size=4, qo_indptr=qo_indptr, page_indptr=page_indptr, max_tokens=k.shape[0]
    )
    return positions, *kernrt.append_kv(k, k, k_cache, v_cache, slots, k_scale=scales, v_scale=0.5)


def fp8_step_inputs(tokens, seed=0):
    """Three requests, with two of the tokens as padding."""
    rng = np.random.default_rng([tokens, seed])
    return {
        "page_indptr": np.int32([0, 3, 4, 6]),
        "last_page_len": rng.integers(1, 5, 3, np.int32),
        "page_table": rng.permutation(6).astype(np.int32),
        "qo_indptr": np.int32([0, tokens - 4, tokens - 3, tokens - 2]),
        "parts": normal(rng, (tokens, 5, 2, 64), "float16"),
        "lses": normal(rng, (tokens, 5, 2), "float32"),
        "k_cache": np.zeros((6, 4, 2, 64), FP8_DTYPES["float8_e4m3fn"]),
        "v_cache": np.zeros((6, 4, 2, 64), FP8_DTYPES["float8_e4m3fn"]),
        "scales": rng.uniform(0.01, 1, 2).astype(np.float32),
    }
