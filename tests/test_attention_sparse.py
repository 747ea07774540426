"""Block-sparse attention. Keys that no block of a request lists are NaN throughout."""

import numpy as np
import pytest

from attention_batches import E4M3, E5M2, HEAD_DIMS, Batch, moved
from attention_paths import MIXED, assert_rows, each_gpu_kernel, each_kernel, each_path
from backends import on

BLOCKS = [(1, 1), (1, 16), (3, 5), (4, 64), (16, 16), (33, 7), (64, 100), (128, 128), (1000, 8), (2, 5000)]


@each_kernel
def test_blocks_on_a_ramp(kernels):
    """The last block row has one query, and the last block column two keys."""
    batch = Batch([10], [5], causal=False).ramp().with_blocks((2, 4))
    batch.blocks[0][:] = [[1, 1, 0], [0, 0, 0], [0, 0, 1]]
    assert_rows(kernels.run(batch), [4.5, 4.5, 0, 0, 9.5], [8, 8, 0, 0, 2])
    batch.options["causal"] = True
    assert_rows(kernels.run(batch), [3.5, 4, 0, 0, 9.5], [6, 7, 0, 0, 2])


@each_path
@pytest.mark.parametrize("block", [(1, 16), (3, 5), (32, 64)], ids=str)
def test_blocks_on_every_path(kernels, path, block):
    path.verify(kernels, path.batch(padding=2, sm_scale=0.25).with_blocks(block, density=0.6))


@each_kernel
@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(("form", "page_size"), [("rows", 16), ("csr", 3), ("packed", 1)])
def test_block_shapes(kernels, block, form, page_size):
    options = {"heads": (4, 1), "head_dim": 64, "form": form, "page_size": page_size, "causal": form == "csr"}
    kernels.verify(Batch([600, 0, 300, 129, 7], [1, 2, 260, 0, 9], **options).with_blocks(block, density=0.5))


@each_kernel
@pytest.mark.parametrize("density", [0, 0.03, 1])
def test_empty_thin_and_full_patterns(kernels, density):
    kernels.verify(MIXED.batch().with_blocks((8, 16), density))
    kernels.verify(MIXED.batch().with_blocks((8, 16), density).with_sinks())


OPTIONS = {
    "window": {"window_left": 100},
    "window without causality": {"window_left": 100, "causal": False},
    "soft cap": {"soft_cap": 2.0},
    "alibi": {"alibi": True},
    "rope": {"rope_theta": 1e4, "dtype": "float16"},
    "e5m2 cache": {"kv_dtype": E5M2},
    "all FP8": {"dtype": E4M3},
    "batch invariant": {"batch_invariant": True},
    "large group": {"heads": (34, 2), "head_dim": 72, "layout": "HND"},
    "no group": {"heads": (3, 3), "head_dim": 512},
    **{f"head sizes {pair}": dict(zip(["head_dim", "head_dim_v"], pair, strict=True)) for pair in HEAD_DIMS},
}


@each_kernel
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("block", [(2, 24), (32, 128)], ids=str)
def test_blocks_with_each_option(kernels, name, block):
    kernels.verify(MIXED.batch(**OPTIONS[name]).with_blocks(block, density=0.6).with_scales())


@each_kernel
@pytest.mark.parametrize("packed", [False, True], ids=["bool", "packed"])
def test_blocks_with_a_mask(kernels, packed):
    kernels.verify(MIXED.batch().with_blocks((5, 24), density=0.6).with_mask(333, packed))


def test_blocks_from_every_framework(backend):
    batch = MIXED.batch().with_blocks((4, 16))
    wide = {name: array.astype(np.int64) for name, array in batch.pattern().items()}
    plan = batch.attention().plan(**moved(backend, batch.lengths() | wide), **batch.bounds())
    batch.check(backend, *batch.run(backend, plan))
    for tokens, keys in [(1, 700), (70, 300)]:
        Batch([keys], [tokens], form="packed").with_blocks((32, 24)).verify_unplanned(backend)


@on(views=True)
def test_a_strided_pattern_of_which_the_plan_keeps_a_copy(backend):
    batch = MIXED.batch().with_blocks((4, 16))
    views = {name: backend.array(np.repeat(array, 2))[::2] for name, array in batch.pattern().items()}
    plan = batch.attention().plan(**moved(backend, batch.lengths()) | views, **batch.bounds())
    for array in views.values():
        array[:] = 0
    batch.check(backend, *batch.run(backend, plan))


@each_kernel
@pytest.mark.parametrize("block", [(1, 8), (3, 20), (16, 16), (40, 128)], ids=str)
def test_a_block_row_does_not_read_the_blocks_of_its_neighbours(kernels, block):
    rows, columns = block
    batch = Batch([6 * columns], [4 * rows], causal=False).with_blocks(block)
    batch.blocks[0][:] = (np.arange(4)[:, None] + np.arange(6)) % 2
    right = kernels.run(batch)
    batch.check(kernels.backend, *right)
    for array in (batch.keys[0], batch.values[0]):
        array[np.arange(6 * columns) // columns % 2 == 0] = np.nan
    unaffected = np.arange(4 * rows) // rows % 2 == 0
    for got, expected in zip(kernels.run(batch), right, strict=True):
        np.testing.assert_array_equal(got[unaffected], expected[unaffected])
        assert np.isnan(got[~unaffected]).all()


def test_planning_again_with_other_patterns(backend):
    first = MIXED.batch().with_blocks((4, 16), capacity=(40, 600))
    plan = first.plan(backend)
    first.check(backend, *first.run(backend, plan))
    for batch, block in [(Batch([900, 70], [9, 30]), {"block": (4, 16)}), (Batch([50, 0, 400]), {})]:
        batch.with_blocks((4, 16))
        plan = batch.attention().plan(**moved(backend, batch.lengths()), **block, out=plan)
        batch.check(backend, *batch.run(backend, plan))


def three_requests(tokens):
    """Each has two block rows that list blocks 0, 2 and 4 of its 5."""
    batch = Batch([150] * 3, [2 * tokens] * 3, heads=(4, 1), head_dim=64, causal=False)
    for blocks in batch.with_blocks((tokens, 32)).blocks:
        blocks[:] = [1, 0, 1, 0, 1]
    return batch


# Indices for the first block row of the middle request.
BAD_ROWS = [[0, 2, 5], [0, 2, 2**31 - 1], [-1, 2, 4], [2, 0, 4], [0, 2, 2]]


def run_with_pattern(backend, batch, pattern, **tuning):
    plan = batch.attention(**tuning).plan(**moved(backend, batch.lengths() | pattern), **batch.bounds())
    return batch.run(backend, plan, **batch.inputs(unused=0), **batch.outputs(fill=7))


def with_bad_row(batch, indices):
    pattern = batch.pattern()
    pattern["block_indices"][6:9] = indices
    return pattern


def malformed_indptrs(batch):
    for index, value in [(3, -4), (3, 2), (6, 19), (6, 2**31 - 1)]:
        pattern = batch.pattern()
        pattern["block_indptr"][index] = value
        yield pattern


def too_few_rows(batch):
    return {"block_indptr": batch.pattern()["block_indptr"][:-1]}


@on(gpu=False)
def test_the_cpu_raises_for_a_bad_pattern(backend):
    batch = three_requests(2)
    for indices in BAD_ROWS:
        with backend.raises_for_bad_values("block_indices"):
            run_with_pattern(backend, batch, with_bad_row(batch, indices))
    for pattern in [*malformed_indptrs(batch), too_few_rows(batch)]:
        with backend.raises_for_bad_values("block_indptr"):
            run_with_pattern(backend, batch, pattern)
    batch.verify(backend)


@each_gpu_kernel
@pytest.mark.sanitizer
@pytest.mark.parametrize("tokens", [2, 20])
def test_a_gpu_marks_the_rows_of_a_bad_pattern(kernels, tokens):
    backend, batch = kernels.backend, three_requests(tokens)
    cases = [(with_bad_row(batch, indices), 2) for indices in BAD_ROWS] + [(too_few_rows(batch), 5)]
    for pattern, block_row in cases:
        out, lse = run_with_pattern(backend, batch, pattern, portable=kernels.portable)
        batch.check(backend, out, lse, requests={0, 1, 2} - {block_row // 2})
        rows = slice(block_row * tokens, (block_row + 1) * tokens)
        assert np.isnan(out[rows]).all() and np.isnan(lse[rows]).all(), pattern
    for pattern in malformed_indptrs(batch):
        run_with_pattern(backend, batch, pattern, portable=kernels.portable)
    kernels.verify(batch)
