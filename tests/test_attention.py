"""Attention's results, against the float64 reference and against values worked out on paper."""

import importlib
import os

import numpy as np
import pytest

import kernrt
from attention_batches import HEAD_DIMS, Batch, moved
from attention_paths import assert_rows
from backends import DTYPES, on

FORMS = ["rows", "csr", "packed"]
# kv_lens and qo_lens
KINDS = {
    "decode": ([1, 15, 16, 17, 0, 64, 65, 300], None),
    "prefill": ([33, 70, 200], [33, 70, 45]),
    "mixed": ([40, 0, 129, 7, 260, 64, 3], [1, 1, 50, 0, 3, 5, 9]),
}
MIXED = KINDS["mixed"]
WIDE_KEYS = {"head_dim": 192, "head_dim_v": 128}
kinds = pytest.mark.parametrize("kind", KINDS)
promised_or_not = pytest.mark.parametrize("promises", [False, True], ids=["unpromised", "promised"])


@kinds
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_cache_forms(backend, kind, form, layout):
    Batch(*KINDS[kind], form=form, layout=layout, causal=layout == "NHD").verify(backend)


@pytest.mark.parametrize("page_size", [1, 3, 64, 256])
@pytest.mark.parametrize(("form", "layout"), [("rows", "NHD"), ("csr", "HND")])
def test_page_sizes(backend, page_size, form, layout):
    Batch(*MIXED, page_size=page_size, form=form, layout=layout).verify(backend)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_dtypes_and_head_sizes(backend, dtype, head_dim):
    Batch([77, *MIXED[0]], [33, *MIXED[1]], dtype=dtype, head_dim=head_dim).verify(backend)
    Batch([90, 300, 5], [8, 1, 5], dtype=dtype, head_dim=head_dim).verify(backend, promises=True)


@on(gpu=False)
@pytest.mark.parametrize(("head_dim", "head_dim_v"), HEAD_DIMS)
def test_float32_on_the_cpu(backend, head_dim, head_dim_v):
    Batch(*MIXED, dtype="float32", head_dim=head_dim, head_dim_v=head_dim_v).verify(backend)


@kinds
@pytest.mark.parametrize(
    ("form", "layout", "dtype"),
    [("rows", "NHD", "bfloat16"), ("csr", "HND", "float16"), ("packed", "NHD", "float16")],
)
def test_keys_wider_than_values(backend, kind, form, layout, dtype):
    Batch(*KINDS[kind], **WIDE_KEYS, form=form, layout=layout, dtype=dtype, padding=2).verify(backend)


@pytest.mark.parametrize("cluster", [-1, 4])
def test_keys_wider_than_values_in_split_decode(backend, cluster):
    Batch([1100, 0, 70], **WIDE_KEYS, padding=1).verify(backend, cluster=cluster, heads_per_cta=2)


@pytest.mark.parametrize(("tokens", "keys"), [(1, 700), (9, 1200), (70, 70)])
def test_keys_wider_than_values_in_allocated_outputs(backend, tokens, keys):
    batch = Batch([keys], [tokens], **WIDE_KEYS)
    arrays = map(backend.array, (batch.q, batch.keys[0], batch.values[0]))
    batch.check(backend, *map(backend.float64, kernrt.attention(*arrays, causal=True, return_lse=True)))
    batch.check(backend, backend.float64(batch.plan(backend).run(**moved(backend, batch.inputs()))))


@pytest.mark.parametrize("heads", [(3, 3), (14, 2), (16, 1), (48, 2), (32, 1), (71, 1), (130, 1)], ids=str)
def test_group_sizes(backend, heads):
    Batch([70, 0, 19, 200], heads=heads).verify(backend)
    Batch([70, 21, 19, 100], [1, 21, 2, 5], heads=heads, head_dim=64).verify(backend)


@pytest.mark.parametrize("heads", [(40, 8), (24, 4), (28, 4), (64, 4), (71, 1)], ids=str)
def test_each_query_head_reads_its_kv_head(backend, heads):
    batch = Batch([20, 9], [1, 9], heads=heads).ramp()
    for values in batch.values:
        values[:] = np.arange(1, heads[1] + 1)[:, None]
    out, _ = batch.run(backend)
    assert (out == (np.arange(heads[0]) // (heads[0] // heads[1]) + 1)[:, None]).all()


@promised_or_not
@pytest.mark.parametrize("rows", [16, 32, 64, 128])
def test_requests_around_the_tile_heights(backend, rows, promises):
    for tokens in (rows - 1, rows, rows + 1):
        Batch([150, 40], [tokens, tokens - 1], heads=(2, 2), head_dim=64).verify(backend, promises)
    for tokens in (rows // 4, rows // 4 + 1):
        Batch([150, 40], [tokens, tokens - 1], heads=(4, 1)).verify(backend, promises)


@promised_or_not
@pytest.mark.parametrize(
    "lengths",
    [([1], None), ([700], None), ([700, 33], None), ([300], [3]), ([300], [70]), ([5, 300], [5, 40])],
    ids=str,
)
def test_batches_of_one_and_two(backend, lengths, promises):
    Batch(*lengths).verify(backend, promises)


@pytest.mark.parametrize("causal", [False, True])
def test_every_short_length(backend, causal):
    lengths = np.arange(67)
    Batch(lengths, 1 + lengths % 6, heads=(4, 1), head_dim=64, causal=causal).verify(backend)


@promised_or_not
def test_long_contexts_on_the_short_list(backend, promises):
    Batch([9000, 2, 2049], heads=(4, 1)).verify(backend, promises)


@pytest.mark.parametrize("causal", [False, True])
def test_long_contexts_on_the_long_list(backend, causal):
    Batch([3000, 1500, 1100], [35, 1, 6], heads=(4, 1), head_dim=64, causal=causal).verify(backend)


def test_split_tiles_with_rows_that_see_nothing_of_a_piece(backend):
    Batch([1100], [1150], heads=(1, 1), head_dim=64).verify(backend)


@pytest.mark.parametrize("ragged", [False, True])
def test_several_hundred_requests(backend, rng, ragged):
    qo_lens = rng.choice([0, 1, 1, 1, 2, 9], 700) if ragged else None
    Batch(rng.integers(0, 40, 700), qo_lens, heads=(2, 1), head_dim=64, form="csr", page_size=4).verify(
        backend
    )


@pytest.mark.parametrize(
    "tuning",
    [
        {"ctas": 1},
        {"ctas": 12},
        {"ctas": 320, "min_share": 1},
        {"min_share": 7},
        {"heads_per_cta": 1, "ctas": 20, "min_share": 1},
        {"heads_per_cta": 2, "ctas": 3},
        {"heads_per_cta": 2, "min_share": 1},
        {"heads_per_cta": 4, "ctas": 3},
        {"heads_per_cta": 4, "min_share": 1},
    ],
    ids=str,
)
def test_forced_schedules(backend, tuning):
    kv_lens = [130, 1, 0, 500, 17, 64, 90, 33]
    Batch(kv_lens, heads=(8, 4)).verify(backend, **tuning)
    Batch(kv_lens, [2, 1, 3, 16, 9, 1, 12, 0], heads=(8, 4), head_dim=64).verify(backend, True, **tuning)
    Batch(kv_lens[:5], [9, 1, 3, 8, 2], heads=(8, 4), head_dim=256, dtype="float16").verify(backend, **tuning)


@pytest.mark.parametrize("cluster", [-1, 1, 2, pytest.param(8, marks=pytest.mark.sanitizer)])
def test_a_cluster_for_each_request(backend, cluster):
    Batch([1100, 0, 3], head_dim=256, padding=2).verify(backend, cluster=cluster)
    plan = Batch([900] * 4, [8] * 4).plan(backend, promises=True, cluster=cluster, heads_per_cta=2)
    smaller = Batch([900, 2, 70], [8, 5, 0], padding=3)
    attention = smaller.attention(cluster=cluster, heads_per_cta=2)
    plan = attention.plan(**moved(backend, smaller.lengths()), out=plan)
    smaller.check(backend, *smaller.run(backend, plan))


@on(gpu=True)
@pytest.mark.sanitizer
@pytest.mark.parametrize(("form", "head_dim"), [("rows", 128), ("csr", 64), ("packed", 256)])
def test_every_kernel_in_a_small_batch(backend, form, head_dim):
    options = {"heads": (4, 2), "form": form, "head_dim": head_dim, "page_size": 3}
    Batch([1100, 0, 200, 5, 37], [9, 1, 2, 1, 1], padding=2, **options).verify(backend, ctas=8)
    Batch([150, 20, 70], [16, 9, 1], **options).verify(backend, True, ctas=3, heads_per_cta=2)


@pytest.mark.parametrize("qo_lens", [None, [1, 1, 1]], ids=["decode", "prefill"])
def test_empty_request(backend, qo_lens):
    assert_rows(Batch([5, 0, 17], qo_lens).ramp().run(backend), [3, 0, 9], [5, 0, 17])


@pytest.mark.parametrize("tokens", [4, 70])
def test_fully_masked_rows(backend, tokens):
    blind = [0] * (tokens - 2)
    assert_rows(Batch([2], [tokens]).ramp().run(backend), [*blind, 1, 1.5], [*blind, 1, 2])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tokens", [1, 13])
def test_garbage_in_unused_slots(backend, form, tokens):
    batch = Batch([13], [tokens], form=form).ramp()
    seen = np.arange(14 - tokens, 14)
    clean = batch.run(backend, **batch.inputs(unused=0))
    assert_rows(clean, (seen + 1) / 2, seen)
    for garbage in (np.nan, np.inf):
        for got, expected in zip(batch.run(backend, **batch.inputs(unused=garbage)), clean, strict=True):
            np.testing.assert_array_equal(got, expected)


def test_log_sum_exp_is_natural_and_merges(backend):
    batch = Batch([8]).ramp()
    assert_rows(batch.run(backend), [4.5], [8])
    q, k, v = batch.q, batch.keys[0], batch.values[0]
    first, second = (
        kernrt.attention(*map(backend.array, (q, k[part], v[part])), return_lse=True)
        for part in (slice(2), slice(2, 8))
    )
    assert_rows(map(backend.float64, kernrt.merge_states(*first, *second)), [4.5], [8])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("sm_scale", [1e-6, 0.5, 40.0])
def test_small_and_large_scores(backend, dtype, sm_scale):
    Batch([600, 1100, 50], [1, 9, 50], heads=(4, 1), dtype=dtype, sm_scale=sm_scale).verify(backend)


@pytest.mark.parametrize("peak_at", [0, 515, 1090])
def test_one_key_far_above_the_others(backend, peak_at):
    batch = Batch([1100, 1100], [1, 9], heads=(4, 1), dtype="float16")
    batch.q[..., 0] = 40
    for keys in batch.keys:
        keys[peak_at, :, 0] = 40
    batch.verify(backend)


def test_all_scores_far_below_zero(backend):
    batch = Batch([1100, 1100, 7], [1, 9, 7], heads=(4, 1))
    batch.q[..., 0] = 1024
    for keys in batch.keys:
        keys[..., 0] = -1024
    batch.verify(backend)


def test_requests_that_share_pages(backend):
    batch = Batch([50, 40, 32], [1, 20, 2])
    for request in (1, 2):
        batch.keys[request][:32], batch.values[request][:32] = batch.keys[0][:32], batch.values[0][:32]
    table = batch.inputs()["page_table"]
    table[1:, :2] = table[0, :2]
    batch.check(backend, *batch.run(backend, page_table=table))


@kinds
def test_padding_rows(backend, kind):
    Batch(*KINDS[kind], padding=37).verify(backend)


def test_fewer_rows_than_max_tokens(backend):
    batch = Batch(*MIXED)
    plan = batch.attention().plan(
        **moved(backend, batch.lengths()), max_tokens=5000, max_qo_len=999, max_kv_len=2**40
    )
    batch.check(backend, *batch.run(backend, plan))


@pytest.mark.parametrize("form", FORMS)
def test_zero_requests_and_zero_rows(backend, form):
    Batch([], form=form).verify(backend)
    Batch([], [], form=form, padding=3).verify(backend)
    Batch([5, 20], [0, 0], form=form).verify(backend, promises=True)
    Batch([5, 20], [0, 0], form=form, padding=2).verify(backend)


@pytest.mark.parametrize("form", FORMS)
def test_zero_pages(backend, form):
    batch = Batch([0, 0], [1, 20], form=form)
    inputs = batch.inputs()
    empty = {"k": inputs["k"][:0], "v": inputs["v"][:0]}
    if form != "packed":
        empty["page_table"] = inputs["page_table"][..., :0]
    if form == "csr":
        empty["page_indptr"] = np.zeros(3, np.int32)
    batch.check(backend, *batch.run(backend, batch.plan(backend, promises=True), **empty))


@pytest.mark.parametrize("form", ["rows", "csr"])
@pytest.mark.parametrize("wide", [("kv_lens", "page_table"), ("qo_indptr", "page_indptr")], ids=str)
def test_mixed_index_widths(backend, form, wide):
    def widened(arrays):
        return {name: array.astype(np.int64) if name in wide else array for name, array in arrays.items()}

    batch = Batch(*MIXED, form=form)
    plan = batch.attention().plan(**moved(backend, widened(batch.lengths())), **batch.bounds())
    batch.check(backend, *batch.run(backend, plan, **widened(batch.inputs())))


def window(backend, values, margins):
    """`values` as a view of a larger array, with so many NaNs on both sides of each axis."""
    whole = backend.array(np.pad(values, [(margin, margin) for margin in margins], constant_values=np.nan))
    return whole, whole[
        tuple(slice(margin, margin + size) for margin, size in zip(margins, values.shape, strict=True))
    ]


def every_other(backend, indices):
    return backend.array(np.stack([np.full_like(indices, -1), indices], -1))[..., 1]


@on(views=True)
@pytest.mark.sanitizer
@pytest.mark.parametrize("form", FORMS)
def test_strided_arguments(backend, form):
    batch = Batch(*MIXED, form=form, padding=1)
    inputs, outputs = batch.inputs(), batch.outputs()
    lengths = {name: every_other(backend, array) for name, array in batch.lengths().items()}
    views = {name: every_other(backend, array) for name, array in inputs.items() if name.startswith("page")}
    _, views["q"] = window(backend, inputs["q"], (1, 2, 8))
    _, views["k"] = window(backend, inputs["k"], (1, 2, 1, 16)[-inputs["k"].ndim :])
    views["v"] = backend.array(inputs["v"].swapaxes(0, -2).copy()).swapaxes(0, -2)
    whole_out, views["out"] = window(backend, outputs["out"], (2, 1, 24))
    whole_lse, head_major_lse = window(backend, outputs["lse"].T, (1, 3))
    out, lse = batch.attention().plan(**lengths, **batch.bounds()).run(**views, lse=head_major_lse.T)
    batch.check(backend, backend.float64(out), backend.float64(lse))
    assert (~np.isnan(backend.float64(whole_out))).sum() == outputs["out"].size
    assert (~np.isnan(backend.float64(whole_lse))).sum() == outputs["lse"].size


@on(views=True)
def test_k_and_v_interleaved_in_one_cache(backend):
    batch = Batch(*MIXED)
    inputs = batch.inputs()
    cache = backend.array(np.stack([inputs.pop("k"), inputs.pop("v")], 1))
    out = batch.plan(backend).run(k=cache[:, 0], v=cache[:, 1], **moved(backend, inputs))
    batch.check(backend, backend.float64(out))


def test_output_over_q(backend):
    batch = Batch([1100, 900, 40], [9, 1, 40], heads=(4, 1))
    inputs = moved(backend, batch.inputs())
    out = batch.plan(backend).run(**inputs, out=inputs["q"])
    assert (out is inputs["q"]) == backend.updates_in_place
    batch.check(backend, backend.float64(out))


@on(views=True)
def test_offsets_beyond_32_bits(backend):
    """An 8.6 GB cache, of which only the used pages are ever touched."""
    batch = Batch([16, 16, 16, 16], [1, 1, 16, 16], heads=(8, 2), page_size=16)
    ids = [2**19, 2**20, 2**19 + 1, 2**20 + 1]
    batch.values = batch.keys
    q, framework = backend.array(batch.q), importlib.import_module(backend.framework)
    placement = {"device": q.device} if backend.framework == "torch" else {}
    bits = framework.empty((2**20 + 2, 16, 2, 128), dtype=framework.int16, **placement)
    for page, keys in zip(ids, batch.keys, strict=True):
        bits[page] = backend.array(keys.view(np.int16))
    cache, table = bits.view(q.dtype), backend.array(np.array(ids, np.int32)[:, None])
    out = batch.plan(backend).run(q, cache, cache, table)
    batch.check(backend, backend.float64(out))


def test_allocated_outputs(backend):
    batch = Batch(*MIXED, padding=2)
    plan, inputs = batch.plan(backend), moved(backend, batch.inputs())
    out, lse = map(backend.numpy, plan.run(**inputs, return_lse=True))
    assert (out.dtype, lse.dtype) == (DTYPES["bfloat16"], np.float32)
    batch.check(backend, out.astype(np.float64), lse.astype(np.float64))
    np.testing.assert_array_equal(backend.float64(plan.run(**inputs)), out.astype(np.float64))


def test_planning_again_into_one_plan(backend):
    plan = Batch([9] * 7, [20] * 7).plan(backend)
    for batch in (Batch(*MIXED), Batch([1200, 3], [30, 1]), Batch([7, 400, 0]), Batch([], [], padding=1)):
        planned = batch.attention().plan(**moved(backend, batch.lengths()), out=plan)
        assert (planned is plan) == backend.updates_in_place
        plan = planned
        batch.check(backend, *batch.run(backend, plan))


@on(views=True)
def test_a_plan_keeps_its_own_copy_of_the_lengths(backend):
    batch = Batch(*MIXED)
    lengths = moved(backend, batch.lengths())
    plan = batch.attention().plan(**lengths, **batch.bounds())
    for array in lengths.values():
        array[:] = 1
    batch.check(backend, *batch.run(backend, plan))


def test_the_same_bits_every_time(backend):
    batch = Batch([2500, 1300, 40, 700], [1, 20, 40, 3], heads=(4, 1))
    first = batch.run(backend)
    for _ in range(3):
        for again, expected in zip(batch.run(backend), first, strict=True):
            np.testing.assert_array_equal(again, expected)


@pytest.mark.parametrize(
    ("tokens", "keys"), [(1, 1500), (6, 90), (33, 77), (9, 1200), (40, 3), (3, 0), (0, 5)]
)
@pytest.mark.parametrize(
    "options",
    [{"causal": True, "layout": "NHD"}, {"causal": False, "layout": "HND", "sm_scale": 0.05}],
    ids=str,
)
def test_one_request_without_a_plan(backend, tokens, keys, options):
    batch = Batch([keys], [tokens], **options)
    k, v = (
        rows[0].swapaxes(0, 1) if batch.layout == "HND" else rows[0] for rows in (batch.keys, batch.values)
    )
    results = kernrt.attention(**moved(backend, {"q": batch.q, "k": k, "v": v} | batch.outputs()), **options)
    batch.check(backend, *map(backend.float64, results))


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNRT_TEST_BATCHES", "8"))))
def test_random_batches(backend, seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def lengths(count, most):
        return np.exp(rng.uniform(0, np.log(most + 2), count)).astype(int) - 1

    count, kv_heads, group = one_of(1, 2, 5, 12), one_of(1, 2, 3, 4), one_of(1, 2, 4, 5, 8, 17)
    batch = Batch(
        lengths(count, one_of(40, 400, 1500)),
        one_of(None, lengths(count, 4), lengths(count, 300 // group)),
        heads=(kv_heads * group, kv_heads),
        head_dim=one_of(64, 128, 256),
        dtype=one_of("float16", "bfloat16"),
        causal=one_of(False, True),
        form=one_of(*FORMS),
        page_size=one_of(1, 3, 16, 24, 64, 256),
        layout=one_of("NHD", "HND"),
        padding=one_of(0, 0, 5),
        seed=seed,
    )
    tuning = {"ctas": one_of(0, 0, 3, 17), "heads_per_cta": one_of(0, 1, 2, 4), "min_share": one_of(0, 1, 3)}
    batch.verify(backend, one_of(False, True), **tuning, cluster=one_of(0, 0, -1, 4))
