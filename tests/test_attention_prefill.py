"""The GPU's long-query kernels: each way that keys are loaded, tiles are scheduled and launches overlap.

Hopper has a kernel of its own, and `portable=1` forces the other. Elsewhere the two settings are the same.
"""

import numpy as np
import pytest

from attention_batches import HEAD_DIMS, Batch, moved
from backends import on
from reference.attention import attention

both_kernels = pytest.mark.parametrize("portable", [0, 1], ids=["chosen", "portable"])
head_dims = pytest.mark.parametrize(("head_dim", "head_dim_v"), HEAD_DIMS)
layouts = pytest.mark.parametrize("layout", ["NHD", "HND"])

# With four query heads to a KV head, all are long requests. Their keys end within a TMA box, at its edge and
# before the first, and the longest goes round every ring of buffers.
RAGGED = ([1003, 64, 0, 5, 200], [9, 64, 10, 11, 33])


@on(gpu=True)
@both_kernels
@head_dims
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_compiled_kernel(backend, portable, head_dim, head_dim_v, dtype):
    """With three CTAs, each goes from item to item."""
    batch = Batch(*RAGGED, head_dim=head_dim, head_dim_v=head_dim_v, dtype=dtype, causal=dtype == "bfloat16")
    batch.verify(backend, portable=portable, ctas=3)


@on(gpu=True)
@head_dims
@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.sanitizer)])
def test_scores_that_leap_above_all_before(backend, head_dim, head_dim_v, dtype):
    """Hopper redoes a block whose weights grow too great: here first, middle and masked ones."""
    batch = Batch([700, 500], [40, 33], heads=(4, 1), head_dim=head_dim, head_dim_v=head_dim_v, dtype=dtype)
    batch.q[..., 0] = head_dim**0.5 * np.array([1, 0.25, 0, -1])
    batch.q[8:16, :, 0] = 0
    for keys in batch.keys:
        keys[..., 0] = 0
        for key, score in [(9, 24), (200, 33), (270, 52), (400, 200), (len(keys) - 20, 230)]:
            keys[key : key + 3, :, 0] = score
    batch.verify(backend, ctas=1)


@on(gpu=True)
@layouts
@pytest.mark.parametrize(
    ("page_size", "head_dim", "head_dim_v"),
    [
        *[
            (16, 192, 128),
            (64, 64, 64),
            (48, 128, 128),
            (256, 128, 128),
            (256, 256, 256),
        ],  # boxes of 16 keys or more
        *[(8, 128, 128), (8, 256, 256), (24, 64, 64), (24, 192, 128)],  # boxes of 8
        *[(1, 64, 64), (1, 256, 256), (5, 128, 128), (5, 192, 128)],  # gathered
    ],
)
def test_pages_and_boxes(backend, layout, page_size, head_dim, head_dim_v):
    options = {"page_size": page_size, "layout": layout, "form": "rows" if layout == "NHD" else "csr"}
    Batch(*RAGGED, head_dim=head_dim, head_dim_v=head_dim_v, **options).verify(backend, ctas=3)


@on(gpu=True)
@layouts
@head_dims
def test_packed_keys_between_other_requests_nan(backend, layout, head_dim, head_dim_v):
    """The requests begin at odd keys, and a box that passed one's end would take in NaN."""
    options = {"head_dim": head_dim, "head_dim_v": head_dim_v, "layout": layout}
    batch = Batch([3, 410, 21, 48, 18], [0, 40, 0, 9, 0], form="packed", **options)
    for request in (0, 2, 4):
        batch.keys[request][:] = batch.values[request][:] = np.nan
    batch.check(backend, *batch.run(backend, batch.plan(backend, ctas=3)), requests=[1, 3])


@on(gpu=True, views=True)
@both_kernels
@pytest.mark.parametrize(
    ("axis", "options"),
    [
        (-1, {"form": "packed", "head_dim": 192, "head_dim_v": 128}),
        (-1, {"page_size": 8, "layout": "HND"}),
        (-2, {"form": "packed"}),
        (-2, {"page_size": 32, "head_dim": 64}),
        (1, {"page_size": 24, "layout": "HND", "head_dim": 256}),
    ],
    ids=str,
)
def test_k_and_v_as_slices_of_one_buffer(backend, portable, axis, options):
    batch = Batch(*RAGGED, **options)
    inputs = batch.inputs()
    k, v = inputs.pop("k"), inputs.pop("v")
    fused, before = backend.array(np.concatenate([k, v], axis)), (slice(None),) * (axis % k.ndim)
    views = {"k": fused[*before, : k.shape[axis]], "v": fused[*before, k.shape[axis] :]}
    results = batch.plan(backend, portable=portable).run(**views, **moved(backend, inputs | batch.outputs()))
    batch.check(backend, *map(backend.float64, results))


@on(gpu=True)
@both_kernels
@head_dims
def test_a_short_chunk_on_a_long_context(backend, portable, head_dim, head_dim_v):
    """A full tile and a partial one for each KV head, each cut among many CTAs."""
    batch = Batch([3001], [70], heads=(4, 2), head_dim=head_dim, head_dim_v=head_dim_v, dtype="float16")
    batch.verify(backend, portable=portable)


@on(gpu=True)
@both_kernels
@pytest.mark.parametrize("keys", [512, 1500], ids=["uncut", "cut"])
def test_more_tiles_than_ctas(backend, portable, keys):
    """Whole tiles are dealt, and the rest are cut, unless the promised length is too short for that."""
    batch = Batch([130, keys], [130, 250], heads=(4, 2), head_dim=64, padding=2)
    batch.verify(backend, True, portable=portable, ctas=5)


@on(gpu=True)
@pytest.mark.parametrize("sm_bytes_per_ns", [-1, 0, 1000], ids=["in turn", "chosen", "few SMs for decode"])
@pytest.mark.parametrize("most_keys", [500, 1500], ids=["uncut", "cut"])
def test_mixed_batches_layer_after_layer(backend, sm_bytes_per_ns, most_keys):
    """Each run reads the output of the last, so it must wait for both of that one's kernels."""
    kv_lens, qo_lens = [300, most_keys, 0, 17, 200, most_keys - 50, 90], [1, 100, 1, 2, 70, 1, 4]
    batch = Batch(kv_lens, qo_lens, head_dim=64, sm_scale=1.0, padding=3)
    plan = batch.plan(backend, True, sm_bytes_per_ns=sm_bytes_per_ns)
    inputs, layers = moved(backend, batch.inputs()), [moved(backend, batch.outputs()) for _ in range(3)]
    results = []
    for outputs in layers:
        results.append(plan.run(**inputs, **outputs))
        inputs["q"] = results[-1][0]
    for out, lse in results:
        batch.check(backend, backend.float64(out), backend.float64(lse))
        batch.q = backend.numpy(out)


@on(gpu=True)
@pytest.mark.parametrize(("page_size", "portable"), [(16, 0), (8, 0), (5, 0), (16, 1)])
@pytest.mark.parametrize(("key", "page"), [(0, -1), (235, 2**31 - 1), (299, 400)])
def test_a_bad_page_in_a_prompt(backend, page_size, portable, key, page):
    """TMA would read it as zeros. The same CTAs go on to other tiles, which must not keep the NaN."""
    batch = Batch([150, 300, 170], [40, 100, 9], heads=(4, 1), head_dim=64, page_size=page_size)
    inputs = batch.inputs(unused=0, pages=400)
    inputs["page_table"][1, key // page_size] = page
    plan = batch.plan(backend, True, portable=portable, ctas=2)
    results = batch.run(backend, plan, **inputs, **batch.outputs(fill=7))

    rows, first_lost = batch.rows_of(1), key - key % page_size
    expected = attention(batch.q[rows], batch.keys[1], batch.values[1], **batch.options)
    for got, right in zip(results, expected, strict=True):
        assert np.isnan(got[rows][-(300 - first_lost) :]).all()
        # Its other rows may be NaN too, but never a wrong number.
        np.copyto(got[rows], right, where=np.isnan(got[rows]))
    batch.check(backend, *results)


@on(gpu=True)
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("options", "tuning"),
    [
        ({"page_size": 16, "head_dim": 192, "head_dim_v": 128}, {"sm_bytes_per_ns": 1000}),
        ({"page_size": 8, "head_dim": 64}, {"sm_bytes_per_ns": -1, "ctas": 4}),
        ({"page_size": 5}, {"ctas": 4}),
        ({"page_size": 16}, {"portable": 1, "ctas": 4}),
        ({"form": "packed", "head_dim": 192, "head_dim_v": 128}, {"portable": 1}),
    ],
    ids=["boxes of 16", "boxes of 8", "gathered", "portable", "portable and packed"],
)
def test_each_path_in_a_small_mixed_batch(backend, options, tuning):
    """The first tile is cut. With four CTAs some have several items; with all, Hopper divides its SMs."""
    batch = Batch([1100, 150, 20, 70, 3], [9, 1, 40, 2, 9], heads=(4, 1), padding=1, **options)
    batch.verify(backend, **tuning)
