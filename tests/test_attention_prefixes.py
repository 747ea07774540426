"""Shared prefixes: a hint that changes which keys are read, and no result."""

import numpy as np
import pytest

from attention_batches import E4M3, E5M2, HEAD_DIMS, Batch, moved
from attention_paths import each_gpu_kernel, each_kernel
from backends import on

KV_LENS = [400, 333, 350, 610, 90, 260, 300]
QO_LENS = {"decode": None, "verification": [4, 1, 3, 4, 2, 0, 4], "mixed": [1, 33, 0, 70, 9, 1, 3]}
# prefix_indptr and prefix_lens
PREFIXES = {
    "one group": ([0, 7], [80]),
    "three groups": ([0, 4, 5, 7], [300, 50, 257]),
    "empty groups": ([0, 0, 4, 4, 7, 7], [0, 256, 0, 64, 0]),
    "none shared": ([0, 3, 7], [0, 0]),
    "two levels": ([[0, 7, 7, 7], [0, 4, 5, 7]], [[48, 0, 0], [290, 48, 200]]),
    "three levels": ([[0, 7, 7, 7], [0, 4, 7, 7], [0, 2, 4, 7]], [[7, 0, 0], [100, 33, 0], [320, 345, 80]]),
    "levels that do not nest": ([[0, 3, 7], [0, 2, 7], [0, 5, 7]], [[200, 60], [310, 85], [30, 250]]),
    "a level shorter than the one before": ([[0, 4, 7], [0, 7, 7]], [[300, 80], [40, 0]]),
    "prefixes that reach the queries": ([0, 4, 5, 7], [333, 90, 260]),
}
kinds = pytest.mark.parametrize("kind", QO_LENS)


def shared(kind="mixed", prefixes="two levels", **options):
    return Batch(KV_LENS, QO_LENS[kind], **options).with_prefixes(*PREFIXES[prefixes])


@each_kernel
@kinds
@pytest.mark.parametrize("prefixes", PREFIXES)
def test_groups_and_levels(kernels, kind, prefixes):
    kernels.verify(shared(kind, prefixes, sm_scale=0.25, padding=2))
    kernels.verify(shared(kind, prefixes, causal=False, head_dim=64, dtype="float16"), promises=True)


def test_prefixes_from_every_framework(backend):
    shared().verify(backend)
    batch = shared("decode", "three groups")
    wide = {name: array.astype(np.int64) for name, array in batch.prefixes.items()}
    batch.check(
        backend, *batch.run(backend, batch.attention().plan(**moved(backend, batch.lengths() | wide)))
    )


@on(views=True)
def test_strided_prefixes_of_which_the_plan_keeps_a_copy(backend):
    batch = shared()
    views = {name: backend.array(array.T).T for name, array in batch.prefixes.items()}
    plan = batch.attention().plan(**moved(backend, batch.lengths()) | views, **batch.bounds())
    for array in views.values():
        array[:] = 1
    batch.check(backend, *batch.run(backend, plan))


OPTIONS = {
    "window within the own keys": {"window_left": 20},
    "window into the prefixes": {"window_left": 230},
    "window without causality": {"window_left": 230, "causal": False},
    "soft cap": {"soft_cap": 2.0},
    "alibi": {"alibi": True},
    "rope": {"rope_theta": 1e4, "dtype": "float16"},
    "e5m2 cache": {"kv_dtype": E5M2},
    "all FP8": {"dtype": E4M3},
    "packed": {"form": "packed"},
    "small pages": {"form": "csr", "page_size": 3, "layout": "HND"},
    "large group": {"heads": (34, 2), "head_dim": 72},
    "no group": {"heads": (3, 3), "head_dim": 512},
    **{f"head sizes {pair}": dict(zip(["head_dim", "head_dim_v"], pair, strict=True)) for pair in HEAD_DIMS},
}


@each_kernel
@pytest.mark.parametrize("kind", ["decode", "mixed"])
@pytest.mark.parametrize("name", OPTIONS)
def test_prefixes_with_each_option(kernels, kind, name):
    kernels.verify(shared(kind, **OPTIONS[name]).with_scales())


@each_kernel
@kinds
def test_prefixes_with_sinks_and_masks(kernels, kind):
    kernels.verify(shared(kind).with_sinks())
    for width in (4, 200, 700):  # The wider ones hide shared keys from some rows.
        kernels.verify(shared(kind, head_dim=64, sm_scale=0.4).with_mask(width, packed=width > 4))


@each_kernel
@pytest.mark.parametrize("tuning", [{}, {"ctas": 3}], ids=str)
def test_many_requests_on_a_prefix_that_is_split(kernels, rng, tuning):
    batch = Batch(2100 + rng.integers(1, 60, 40), heads=(4, 1), head_dim=64, sm_scale=0.4)
    kernels.verify(batch.with_prefixes([0, 37, 40], [2100, 2000]).with_sinks(), **tuning)


@each_kernel
def test_requests_without_keys_or_queries(kernels):
    kernels.verify(Batch([0, 0, 50, 50], [1, 2, 0, 0], padding=2).with_prefixes([0, 2, 4], [0, 50]))
    kernels.verify(Batch([50, 50, 50], [0, 60, 1]).with_prefixes([0, 3], [50]).with_sinks())
    kernels.verify(Batch([], [], padding=1).with_prefixes([0, 0], [0]))


@each_kernel
def test_pages_that_are_really_shared(kernels):
    batch = shared(prefixes="three groups")
    inputs = batch.inputs()
    table = inputs["page_table"]
    for members, leader, pages in [(slice(1, 4), 0, 300 // 16), (slice(6, 7), 5, 257 // 16)]:
        inputs["v"][table[members, :pages]] = np.nan
        table[members, :pages] = table[leader, :pages]
    batch.check(kernels.backend, *batch.run(kernels.backend, kernels.plan(batch), **inputs))


@each_kernel
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_group_reads_one_copy_of_each_level(kernels, tokens):
    """The promise is broken: every copy differs, and each level shows in a channel of its own."""
    batch = Batch([1024] * 6, [tokens] * 6, causal=False).ramp()
    batch.with_prefixes([[0, 6, 6], [0, 2, 6]], [[256, 0], [512, 512]])
    for request, values in enumerate(batch.values):
        values[:] = 0
        values[:256, :, 0] = values[256:512, :, 1] = 4 * (request + 1)
        values[512:, :, 2] = 2 * (request + 1)
    # The request whose copy was read.
    read = kernels.run(batch)[0].reshape(6, -1, 128)[..., :3] - 1
    assert (read[..., 2] == np.arange(6)[:, None]).all()
    for level, members in [(0, range(6)), (1, range(2)), (1, range(2, 6))]:
        sources = np.unique(read[members, :, level]).tolist()
        assert len(sources) == 1 and sources[0] in members, (level, members, sources)


def test_planning_again_with_other_groups(backend):
    plan = shared().plan(backend)
    for batch in (
        Batch(KV_LENS, QO_LENS["verification"]).with_prefixes([[0, 3, 7], [0, 2, 7]], [[200, 60], [310, 85]]),
        Batch([700, 650]).with_prefixes([[0, 2], [0, 2]], [[0], [600]]),
    ):
        plan = batch.attention().plan(**moved(backend, batch.lengths()), out=plan)
        batch.check(backend, *batch.run(backend, plan))


# The array, the element and its value
FAULTS = [
    ("prefix_lens", (1, 0), -1),
    ("prefix_lens", (1, 0), 334),
    ("prefix_lens", (0, 0), 2**31 - 1),
    ("prefix_indptr", (0, 0), 1),
    ("prefix_indptr", (1, 1), -3),
    ("prefix_indptr", (1, 2), 3),
    ("prefix_indptr", (1, 3), 6),
    ("prefix_indptr", (1, 3), 10**6),
]


def run_with_fault(backend, batch, name, index, value, **tuning):
    lengths = batch.lengths()
    lengths[name][index] = value
    plan = batch.attention(**tuning).plan(**moved(backend, lengths), **batch.bounds())
    return batch.run(backend, plan, **batch.outputs(fill=7))


@on(gpu=False)
def test_the_cpu_raises_for_bad_prefixes(backend):
    batch = shared()
    for fault in FAULTS:
        with backend.raises_for_bad_values(fault[0]):
            run_with_fault(backend, batch, *fault)
    batch.verify(backend)


@each_gpu_kernel
@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", ["decode", "mixed"])
def test_a_gpu_survives_bad_prefixes(kernels, kind):
    batch = shared(kind, heads=(4, 1), head_dim=64)
    for fault in FAULTS:
        run_with_fault(kernels.backend, batch, *fault, portable=kernels.portable)
    kernels.verify(batch)


@each_gpu_kernel
@pytest.mark.parametrize("bad", range(4))
@pytest.mark.parametrize("length", [5000, 2**31 - 1])
def test_a_bad_length_does_not_spoil_its_group(kernels, bad, length):
    batch = shared("decode", heads=(4, 1), head_dim=64)
    out, lse = run_with_fault(kernels.backend, batch, "kv_lens", bad, length, portable=kernels.portable)
    batch.check(kernels.backend, out, lse, requests=set(range(7)) - {bad})
    assert np.isnan(out[bad]).all() and np.isnan(lse[bad]).all()


@each_gpu_kernel
@pytest.mark.parametrize(("bad", "page"), [([0, 1, 2, 3], 10), ([1], 20)], ids=["shared", "own"])
def test_a_bad_page_survives_the_merge(kernels, bad, page):
    batch = shared("decode", heads=(4, 1), head_dim=64).with_sinks()
    table = batch.inputs()["page_table"]
    table[bad, page] = -1
    out, lse = batch.run(kernels.backend, kernels.plan(batch), page_table=table, **batch.outputs(fill=7))
    batch.check(kernels.backend, out, lse, requests=set(range(7)) - set(bad))
    assert np.isnan(out[bad]).all() and np.isnan(lse[bad]).all()


@each_gpu_kernel
def test_too_many_queries_do_not_spoil_their_group(kernels):
    """The first group has more tokens than all requests together may have."""
    backend = kernels.backend
    batch = Batch([90] * 4, [6, 1, 1, 1], heads=(4, 1), head_dim=64).with_prefixes([0, 2, 4], [64, 48])
    attention = batch.attention(portable=kernels.portable)
    plan = attention.plan(**moved(backend, batch.lengths()), max_tokens=16, max_qo_len=1)
    out, lse = batch.run(backend, plan, **batch.outputs(fill=7))
    batch.check(backend, out, lse, requests=[1, 2, 3])
    assert np.isnan(out[:6]).all() and np.isnan(lse[:6]).all()
