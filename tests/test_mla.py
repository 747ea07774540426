"""MLA's results on each kernel, against the float64 reference and against values worked out on paper.

A plan whose requests have at most 128 rows (queries times heads), by its bounds, uses the short list. Others
use the long one.
"""

import os

import numpy as np
import pytest

import kernrt
from attention_batches import E4M3, E5M2
from attention_paths import assert_rows, assert_same_bits, each_gpu_kernel, each_kernel
from backends import DTYPES, on
from mla_batches import LatentBatch, moved, parts

DECODE = [1, 63, 64, 0, 65, 300, 129]
# kv_lens and qo_lens. Two requests have more queries than keys.
MIXED = [40, 0, 330, 7, 130, 64, 3], [1, 2, 11, 0, 3, 5, 6]
promised_or_not = pytest.mark.parametrize("promises", [False, True], ids=["unpromised", "promised"])


@each_kernel
@pytest.mark.parametrize("heads", [1, 5, 16, 20, 64, 65, 96, 128])
def test_decode(kernels, heads):
    batch = LatentBatch(DECODE, heads=heads)
    kernels.verify(batch)
    kernels.verify(batch, ctas=1)


@each_kernel
@pytest.mark.parametrize("heads", [1, 5, 16, 20, 64, 65, 96, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_several_queries(kernels, heads, causal):
    lengths = MIXED if heads <= 20 else ([300, 0, 2, 65], [3, 1, 3, 2])
    batch = LatentBatch(*lengths, heads=heads, causal=causal, dtype="float16")
    kernels.verify(batch)
    kernels.verify(batch, promises=True)


@each_kernel
@pytest.mark.parametrize("page_size", [1, 3, 8, 16, 24, 64, 256])
@pytest.mark.parametrize(("form", "paired"), [("rows", False), ("csr", True)])
def test_page_sizes(kernels, page_size, form, paired):
    batch = LatentBatch([70, 0, 520, 1, 128], page_size=page_size, form=form, paired=paired)
    kernels.verify(batch)
    kernels.verify(batch, ctas=2)


@on(gpu=False)
def test_float32_on_the_cpu(backend):
    LatentBatch(*MIXED, heads=5, dtype="float32").verify(backend)


@each_kernel
@pytest.mark.parametrize("rows", [16, 32, 64, 128, 256])
def test_requests_around_the_tile_heights(kernels, rows):
    for tokens in (rows - 1, rows, rows + 1):
        kernels.verify(LatentBatch([150, 40], [tokens, tokens - 1], heads=1), promises=True)


@each_kernel
@pytest.mark.parametrize("causal", [False, True])
def test_every_short_length(kernels, causal):
    lengths = np.arange(67)
    batch = LatentBatch(lengths, 1 + lengths % 4, heads=2, causal=causal, page_size=8)
    kernels.verify(batch, promises=True)
    kernels.verify(batch, ctas=3)


@each_kernel
@pytest.mark.parametrize(
    ("kv_lens", "qo_lens", "heads"),
    [([8200], None, 16), ([3000], None, 128), ([5000, 2, 0, 1025, 90], None, 20), ([2500, 600], [3, 1], 64)],
    ids=str,
)
def test_long_and_skewed_batches(kernels, kv_lens, qo_lens, heads):
    batch = LatentBatch(kv_lens, qo_lens, heads=heads)
    kernels.verify(batch)
    kernels.verify(batch, promises=True, ctas=7)


@each_kernel
@pytest.mark.parametrize(
    ("heads", "qo_lens", "promises"),
    [
        (16, None, False),
        (96, None, False),
        (8, [2, 1, 3, 9, 1, 4, 0], True),
        (24, [2, 1, 3, 9, 1, 4, 0], False),
    ],
    ids=["decode", "wide decode", "short list", "long list"],
)
def test_few_workers(kernels, heads, qo_lens, promises):
    """Each takes many items, and requests are cut between them."""
    batch = LatentBatch([130, 1, 0, 700, 17, 64, 200], qo_lens, heads=heads, page_size=16, padding=1)
    for tuning in ({"ctas": 1}, {"ctas": 2}, {"ctas": 3}, {"ctas": 7}, {"min_share": 1}, {"min_share": 5}):
        kernels.verify(batch, promises, **tuning)


@each_kernel
def test_pieces_of_which_some_rows_see_nothing(kernels):
    kernels.verify(LatentBatch([400], [420], heads=1), min_share=1)
    kernels.verify(LatentBatch([330], [128], heads=1), promises=True, min_share=1)


@each_kernel
@pytest.mark.parametrize("ragged", [False, True])
def test_several_hundred_requests(kernels, rng, ragged):
    qo_lens = rng.choice([0, 1, 1, 1, 2, 9], 400) if ragged else None
    kernels.verify(LatentBatch(rng.integers(0, 20, 400), qo_lens, heads=2, form="csr", page_size=4))


@each_kernel
@pytest.mark.parametrize("kv_dtype", [E4M3, E5M2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kv_scale": 0.37, "dtype": "float16", "heads": 128, "paired": True},
        {"kv_scale": np.float32([1.7]), "heads": 20, "page_size": 3, "form": "csr"},
        {"kv_scale": np.array(0.6, np.float32), "qo_lens": [4, 1, 3, 9], "heads": 40, "page_size": 16},
    ],
    ids=["no scale", "number", "array", "long list"],
)
def test_fp8_caches(kernels, kv_dtype, options):
    batch = LatentBatch([65, 0, 2, 400], kv_dtype=kv_dtype, **options)
    kernels.verify(batch)
    kernels.verify(batch, ctas=1)


@each_kernel
@pytest.mark.parametrize("kv_dtype", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_finite_fp8_number(kernels, kv_dtype, dtype):
    batch = LatentBatch([1], kv_dtype=kv_dtype, dtype=dtype).ramp()
    numbers = np.arange(512).astype(np.uint8).view(batch.keys[0].dtype)
    numbers[~np.isfinite(numbers)] = 0
    batch.values[0][:] = numbers
    assert (kernels.run(batch)[0] == numbers.astype(np.float64)).all()


@each_kernel
@pytest.mark.parametrize("kv_scale", [0.5, np.float32([0.5])], ids=["number", "array"])
@pytest.mark.parametrize("kv_dtype", [E4M3, None])
def test_the_scale_is_applied(kernels, kv_dtype, kv_scale):
    batch = LatentBatch([9, 700], kv_dtype=kv_dtype, kv_scale=kv_scale).ramp()
    for values in batch.values:
        values[:] = 2
    assert_rows(kernels.run(batch), [1, 1], [9, 700])


@each_kernel
@pytest.mark.parametrize("kv_scale", [0.0, np.float32([0])], ids=["number", "array"])
def test_a_scale_of_zero(kernels, kv_scale):
    batch = LatentBatch([9, 300], [2, 1], kv_dtype=E4M3, kv_scale=kv_scale)
    assert_rows(kernels.run(batch), [0, 0, 0], [8, 9, 300])


@each_kernel
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("sm_scale", [1e-6, 0.3, 20.0])
def test_small_and_large_scores(kernels, dtype, sm_scale):
    batch = LatentBatch([600, 300, 20], [1, 4, 20], heads=4, dtype=dtype, sm_scale=sm_scale)
    kernels.verify(batch, promises=True)
    kernels.verify(batch, ctas=1)


@each_kernel
@pytest.mark.parametrize("channel", [0, 575])
@pytest.mark.parametrize("peak_at", [0, 330, 695])
def test_one_key_far_above_the_others(kernels, channel, peak_at):
    batch = LatentBatch([700], [2], heads=40, dtype="float16")
    batch.q[:, ::3, channel] = 40
    batch.keys[0][peak_at, :, channel] = 40
    kernels.verify(batch)
    kernels.verify(batch, ctas=1)


@each_kernel
def test_scores_that_keep_rising(kernels):
    batch = LatentBatch([900], heads=70, dtype="float16")
    batch.q[..., 520] = np.linspace(-8, 8, 70)
    batch.keys[0][:, 0, 520] = np.arange(900) / 8
    for ctas in (0, 1, 2):
        kernels.verify(batch, ctas=ctas)


@each_kernel
def test_all_scores_far_below_zero(kernels):
    batch = LatentBatch([600, 7], [1, 7], heads=4)
    batch.q[..., 512] = 1024
    for keys in batch.keys:
        keys[..., 512] = -1024
    kernels.verify(batch)


@each_kernel
@pytest.mark.parametrize("qo_lens", [None, [1, 1, 1]], ids=["decode", "prefill"])
def test_empty_request(kernels, qo_lens):
    assert_rows(kernels.run(LatentBatch([5, 0, 17], qo_lens, heads=64).ramp()), [3, 0, 9], [5, 0, 17])


@each_kernel
@pytest.mark.parametrize("tokens", [4, 30])
def test_fully_masked_rows(kernels, tokens):
    blind = [0] * (tokens - 2)
    assert_rows(kernels.run(LatentBatch([2], [tokens]).ramp()), [*blind, 1, 1.5], [*blind, 1, 2])


@each_kernel
@pytest.mark.parametrize("options", [{}, {"page_size": 16, "paired": True}, {"page_size": 5}], ids=str)
@pytest.mark.parametrize(("tokens", "kv_dtype"), [(1, None), (13, None), (1, E5M2)])
def test_garbage_in_unused_slots(kernels, options, tokens, kv_dtype):
    batch = LatentBatch([13], [tokens], kv_dtype=kv_dtype, **options).ramp()
    plan, seen = kernels.plan(batch), np.arange(14 - tokens, 14)
    clean = batch.run(kernels.backend, plan, **batch.inputs(unused=0))
    if kv_dtype:
        batch.check(kernels.backend, *clean)
    else:
        assert_rows(clean, (seen + 1) / 2, seen)
    for garbage in (np.nan, np.inf):
        assert_same_bits(batch.run(kernels.backend, plan, **batch.inputs(unused=garbage)), clean)


@each_kernel
def test_a_neighbours_nans_stay_its_own(kernels):
    """One worker takes all three in turn, through the same buffers."""
    batch = LatentBatch([200, 3, 70], heads=20)
    batch.keys[0][:], batch.q[0] = np.nan, np.nan
    batch.check(kernels.backend, *kernels.run(batch, ctas=1), requests=[1, 2])


@each_kernel
def test_log_sum_exp_is_natural_and_merges(kernels):
    backend, batch = kernels.backend, LatentBatch([8], page_size=2).ramp()
    assert_rows(kernels.run(batch), [4.5], [8])
    inputs, attention = moved(backend, batch.inputs()), batch.attention(portable=kernels.portable)
    table = inputs.pop("page_table")
    first, second = (
        attention.plan(backend.array(np.int32([keys]))).run(**inputs, page_table=pages, return_lse=True)
        for keys, pages in ((2, table), (6, table[:, 1:]))
    )
    assert_rows(map(backend.float64, kernrt.merge_states(*first, *second)), [4.5], [8])


@each_kernel
@promised_or_not
def test_padding_rows(kernels, promises):
    """With promises no request is long enough to be cut, and there is no merge."""
    kernels.verify(LatentBatch([70, 0, 9], padding=37), promises)
    kernels.verify(LatentBatch([70, 0, 9], [3, 1, 2], heads=65, padding=5), promises)


@each_kernel
def test_zero_requests_rows_and_pages(kernels):
    kernels.verify(LatentBatch([]))
    kernels.verify(LatentBatch([], [], padding=3))
    kernels.verify(LatentBatch([5, 20], [0, 0]), promises=True)
    kernels.verify(LatentBatch([5, 20], [0, 0], padding=2), promises=True)
    batch = LatentBatch([0, 0], [1, 20])
    inputs = batch.inputs()
    empty = {"cache": inputs["cache"][:0], "page_table": inputs["page_table"][:, :0]}
    batch.check(kernels.backend, *batch.run(kernels.backend, kernels.plan(batch), **empty))


@each_kernel
def test_a_cache_of_one_page(kernels):
    batch = LatentBatch([50])
    inputs = batch.inputs()
    page = {"cache": inputs["cache"][inputs["page_table"][0, :1]], "page_table": np.int32([[0]])}
    batch.check(kernels.backend, *batch.run(kernels.backend, kernels.plan(batch), **page))


@each_kernel
def test_requests_that_share_pages(kernels):
    batch = LatentBatch([50, 40, 32], [1, 9, 2], page_size=16)
    for keys in batch.keys[1:]:
        keys[:32] = batch.keys[0][:32]
    table = batch.inputs()["page_table"]
    table[1:, :2] = table[0, :2]
    batch.check(kernels.backend, *batch.run(kernels.backend, kernels.plan(batch), page_table=table))


def window(backend, values, margins):
    """`values` as a view of a larger array, with so many NaNs on both sides of each axis."""
    whole = backend.array(np.pad(values, [(margin, margin) for margin in margins], constant_values=np.nan))
    inner = (slice(margin, margin + size) for margin, size in zip(margins, values.shape, strict=True))
    return whole, whole[tuple(inner)]


@each_kernel
@pytest.mark.sanitizer
@pytest.mark.parametrize("paired", [False, True])
def test_strided_arguments(kernels, paired):
    backend, batch = kernels.backend, LatentBatch([40, 0, 330], [1, 2, 4], heads=5, paired=paired, padding=1)
    inputs, outputs = batch.inputs(), batch.outputs()
    # As a batched product over the heads leaves it.
    q_nope = backend.array(inputs["q_nope"].swapaxes(0, 1).copy()).swapaxes(0, 1)
    _, q_pe = window(backend, inputs["q_pe"], (1, 2, 8))
    if paired:
        latents, rotary = inputs["cache"]
        cache = window(backend, latents, (1, 0, 16))[1], window(backend, rotary, (0, 3, 8))[1]
    else:
        _, cache = window(backend, inputs["cache"], (1, 2, 24))
    table = backend.array(np.stack([inputs["page_table"]] * 2, -1).astype(np.int64))[..., 1]
    whole_out, out = window(backend, outputs["out"], (2, 1, 24))
    whole_lse, head_major_lse = window(backend, outputs["lse"].T, (1, 3))
    out, lse = kernels.plan(batch).run(q_nope, q_pe, cache, table, out=out, lse=head_major_lse.T)
    batch.check(backend, backend.float64(out), backend.float64(lse))
    assert (~np.isnan(backend.float64(whole_out))).sum() == outputs["out"].size
    assert (~np.isnan(backend.float64(whole_lse))).sum() == outputs["lse"].size


@each_kernel
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(("qo_lens", "heads"), [(None, 128), ([9, 1, 4], 20)], ids=["decode", "long list"])
def test_slices_of_one_array_and_output_over_q_nope(kernels, qo_lens, heads, batch_invariant):
    batch = LatentBatch([1100, 90, 40], qo_lens, heads=heads, batch_invariant=batch_invariant)
    backend, inputs = kernels.backend, moved(kernels.backend, batch.inputs())
    for ctas in (0, 1):
        q_nope, q_pe = parts(backend.array(batch.q))
        plan = kernels.plan(batch, ctas=ctas)
        assert plan.run(q_nope, q_pe, parts(inputs["cache"]), inputs["page_table"], out=q_nope) is q_nope
        batch.check(backend, backend.float64(q_nope))
        np.testing.assert_array_equal(backend.float64(q_pe), parts(batch.q)[1].astype(np.float64))


@each_kernel
def test_the_same_bits_every_time(kernels):
    batch = LatentBatch([1500, 700, 40], [1, 2, 3], heads=40)
    first = kernels.run(batch, promises=True)
    for _ in range(3):
        assert_same_bits(kernels.run(batch, promises=True), first)


@each_gpu_kernel
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "options",
    [{}, {"page_size": 3, "form": "csr", "paired": True}, {"kv_dtype": E4M3, "page_size": 16}],
    ids=str,
)
def test_every_kernel_in_a_small_batch(kernels, options):
    kernels.verify(LatentBatch([400, 0, 5, 70], padding=1, **options), ctas=3)
    kernels.verify(LatentBatch([300, 20], [2, 1], heads=72, **options), ctas=2)


@each_kernel
@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNRT_TEST_BATCHES", "12"))))
def test_random_batches(kernels, seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def lengths(count, most):
        return np.exp(rng.uniform(0, np.log(most + 2), count)).astype(int) - 1

    count, heads = one_of(1, 2, 5, 12), one_of(1, 3, 8, 16, 32, 48, 64, 100, 128)
    batch = LatentBatch(
        lengths(count, one_of(100, 600, 1500)),
        one_of(None, lengths(count, 2), lengths(count, 300 // heads)),
        heads=heads,
        dtype=one_of("float16", "bfloat16"),
        kv_dtype=one_of(None, None, E4M3, E5M2),
        kv_scale=one_of(None, None, 0.7, np.float32([1.3])),
        causal=one_of(False, True),
        batch_invariant=one_of(False, False, True),
        form=one_of("rows", "csr"),
        page_size=one_of(1, 3, 8, 16, 24, 64, 256),
        paired=one_of(False, True),
        padding=one_of(0, 0, 5),
        seed=seed,
    )
    kernels.verify(batch, one_of(False, True), ctas=one_of(0, 0, 3, 17), min_share=one_of(0, 1, 3))


# The rest is about the frameworks.


@pytest.mark.parametrize("paired", [False, True])
def test_allocated_outputs(backend, paired):
    batch = LatentBatch(*MIXED, heads=5, paired=paired, padding=2)
    plan, inputs = batch.plan(backend), moved(backend, batch.inputs())
    assert type(plan) is kernrt.MLAPlan
    out, lse = map(backend.numpy, plan.run(**inputs, return_lse=True))
    assert (out.dtype, lse.dtype) == (DTYPES["bfloat16"], np.float32)
    batch.check(backend, out.astype(np.float64), lse.astype(np.float64))
    over_q = plan.run(**inputs, out=inputs["q_nope"])
    assert (over_q is inputs["q_nope"]) == backend.updates_in_place
    np.testing.assert_array_equal(backend.float64(over_q), out.astype(np.float64))


def test_an_fp8_cache_with_its_scale_and_wide_indices(backend):
    batch = LatentBatch([70, 9], kv_dtype=E4M3, kv_scale=np.float32([0.7]), form="csr")
    plan = batch.attention().plan(backend.array(batch.kv_lens.astype(np.int64)))
    batch.check(
        backend, *batch.run(backend, plan, page_indptr=batch.inputs()["page_indptr"].astype(np.int64))
    )


def test_planning_again_into_one_plan(backend):
    plan = LatentBatch([9] * 7, [5] * 7, heads=4).plan(backend)
    for lengths in (MIXED, ([600, 3], [30, 1]), ([7, 400, 0], None)):
        batch = LatentBatch(*lengths, heads=4)
        planned = batch.attention().plan(**moved(backend, batch.lengths()), out=plan)
        assert (planned is plan) == backend.updates_in_place
        plan = planned
        batch.check(backend, *batch.run(backend, plan))
