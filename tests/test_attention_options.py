"""Windows, soft caps, ALiBi, RoPE, sinks and masks, each on every path."""

import numpy as np
import pytest

import kernrt
from attention_batches import E4M3, HEAD_DIMS, Batch, moved
from attention_paths import (
    KERNELS,
    MIXED,
    assert_rows,
    assert_same_bits,
    each_gpu_kernel,
    each_kernel,
    each_path,
)
from backends import DTYPES, on
from reference.attention import standard_slopes

head_dims = pytest.mark.parametrize(("head_dim", "head_dim_v"), HEAD_DIMS)

# Each makes a batch from `Batch` or `Path.batch`, with an option that is strong enough to show.
OPTIONS = {
    "window": lambda make, **options: make(window_left=37, **options),
    "soft cap": lambda make, **options: make(soft_cap=2.5, sm_scale=0.3, **options),
    "alibi": lambda make, **options: make(alibi=True, **options),
    "slopes": lambda make, **options: make(alibi=True, **options).with_slopes(),
    "rope": lambda make, **options: make(rope_theta=1e4, **options),
    "scaled rope": lambda make, **options: make(rope_theta=500.0, rope_scale=4.0, **options),
    "sinks": lambda make, **options: make(**options).with_sinks(),
    "scales": lambda make, **options: make(**options).with_scales(),
    "bool mask": lambda make, **options: make(**options).with_mask(45),
    "packed mask": lambda make, **options: make(**options).with_mask(301, packed=True),
}
each_option = pytest.mark.parametrize("option", OPTIONS)


def with_everything(make, **options):
    settings = {"window_left": 200, "soft_cap": 4.0, "alibi": True, "rope_theta": 1e4, "rope_scale": 2.0}
    return make(**settings | options).with_slopes().with_sinks().with_scales().with_mask(21, packed=True)


@each_path
@each_option
def test_each_option_alone(kernels, path, option):
    path.verify(kernels, OPTIONS[option](path.batch, dtype="float16", padding=2))
    path.verify(kernels, OPTIONS[option](path.batch, causal=False, head_dim=64, form="packed", layout="HND"))


@each_path
@head_dims
def test_all_options_together(kernels, path, head_dim, head_dim_v):
    sizes = {"head_dim": head_dim, "head_dim_v": head_dim_v}
    path.verify(kernels, with_everything(path.batch, dtype="float16", form="csr", **sizes))


@on(gpu=False)
@each_option
def test_each_option_in_float32(backend, option):
    OPTIONS[option](MIXED.batch, dtype="float32").verify(backend)


def test_all_options_from_every_framework(backend):
    with_everything(MIXED.batch).verify(backend)
    MIXED.batch().with_mask(9).with_sinks("bfloat16").with_scales("number", "one", None).verify(backend)


@each_option
def test_each_option_without_a_plan(backend, option):
    for tokens, keys in [(1, 700), (40, 330)]:
        batch = OPTIONS[option](Batch, kv_lens=[keys], qo_lens=[tokens], form="packed", dtype="float16")
        batch.verify_unplanned(backend)


@each_option
def test_each_option_moves_the_result_beyond_the_bounds(option):
    """Or the tests above would pass without it."""
    batch = OPTIONS[option](MIXED.batch, dtype="float16")
    plain = MIXED.batch(dtype="float16", sm_scale=batch.options["sm_scale"])
    for kernels in KERNELS:
        with pytest.raises(AssertionError, match="out of request"):
            batch.check(kernels.backend, kernels.run(plain)[0])


@each_gpu_kernel
@pytest.mark.sanitizer
@pytest.mark.parametrize("rope_theta", [None, 1e4])
def test_all_options_in_a_small_batch(kernels, rope_theta):
    rope = {"rope_theta": rope_theta, "rope_scale": 1.0}
    lengths = {"kv_lens": [1100, 150, 20, 700, 3], "qo_lens": [9, 1, 40, 2, 9], "heads": (4, 1)}
    kernels.verify(with_everything(Batch, **lengths, **rope, window_left=600, padding=1), ctas=4)
    kernels.verify(with_everything(Batch, **lengths, **rope, head_dim=72, kv_dtype=E4M3, page_size=3))


@each_kernel
def test_a_window_on_a_ramp(kernels):
    """A causal window of w shows w + 1 keys, and one that is not causal has no right bound."""
    assert_rows(kernels.run(Batch([10, 2], window_left=3).ramp()), [8.5, 1.5], [4, 2])
    assert_rows(kernels.run(Batch([10], window_left=0).ramp()), [10], [1])
    means, counts = [1, 1.5, 2, 3, 4, 5], [1, 2, 3, 3, 3, 3]
    assert_rows(kernels.run(Batch([6], [6], window_left=2).ramp()), means, counts)
    means, counts = [3.5, 3.5, 3.5, 4, 4.5, 5], [6, 6, 6, 5, 4, 3]
    assert_rows(kernels.run(Batch([6], [6], window_left=2, causal=False).ramp()), means, counts)


@each_kernel
@pytest.mark.parametrize("window", [0, 1, 15, 16, 63, 127, 128, 191, 300, 2**30, 2**40])
def test_window_sizes(kernels, window):
    options = {"heads": (4, 1), "window_left": window, "sm_scale": 0.3}
    kernels.verify(Batch([700, 513, 129, 400, 20], [1, 2, 129, 70, 30], **options))
    kernels.verify(Batch([450, 300], [260, 1], head_dim=64, causal=False, **options), ctas=3)


@each_kernel
@pytest.mark.parametrize("tokens", [1, 7, 33])
def test_a_window_that_begins_at_every_offset(kernels, tokens):
    """In a page, and in a block of keys. The keys before it are NaN."""
    kv_lens = 60 + np.arange(0, 200, 3)
    kernels.verify(Batch(kv_lens, [tokens] * len(kv_lens), heads=(4, 1), head_dim=64, window_left=20), True)


@each_kernel
@pytest.mark.parametrize(
    ("form", "page_size"), [("rows", 1), ("csr", 5), ("rows", 8), ("csr", 48), ("rows", 256), ("packed", 1)]
)
@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_keys_before_the_window_change_nothing(kernels, form, page_size, garbage):
    options = {"heads": (4, 1), "form": form, "page_size": page_size, "window_left": 270}
    batch = Batch([1000, 777, 900, 530], [1, 40, 3, 150], **options)
    plan = kernels.plan(batch)
    clean, dirty = (batch.run(kernels.backend, plan, **batch.inputs(unused=x)) for x in (0, garbage))
    batch.check(kernels.backend, *clean)
    assert_same_bits(dirty, clean)


@each_kernel
def test_a_wide_window_in_split_requests(kernels):
    batch = Batch([5000, 4000, 2500], [1, 35, 4], heads=(4, 1), head_dim=64, window_left=2047, sm_scale=0.4)
    kernels.verify(batch)
    kernels.verify(batch, True, ctas=7)


@each_kernel
@pytest.mark.parametrize("hide", ["window", "mask"])
@pytest.mark.parametrize("score", [-300, 300])
def test_hidden_keys_with_extreme_scores(kernels, hide, score):
    """A row's reference for its weights must not come from a key that it does not see."""
    options = {"window_left": 20} if hide == "window" else {}
    batch = Batch([300, 300, 150], [3, 140, 150], heads=(4, 1), dtype="float16", **options)
    batch.q[..., 0] = 128**0.5
    for keys in batch.keys:
        keys[:, :, 0] = np.where(np.arange(len(keys)) % 128 < 40, score, -score)[:, None]
    if hide == "mask":
        batch.with_mask(300).mask[:, :170] = False
    kernels.verify(batch)


@each_kernel
@pytest.mark.parametrize(("cap", "sm_scale"), [(50.0, None), (50.0, 3.0), (0.01, None), (30.0, 1e4)])
def test_soft_caps_from_unreached_to_saturated(kernels, cap, sm_scale):
    kernels.verify(MIXED.batch(soft_cap=cap, sm_scale=sm_scale, head_dim=256, dtype="float16"))


@each_kernel
def test_the_soft_cap_comes_after_the_scales_and_before_alibi(kernels):
    """Two keys whose scores 0.5 * 2 * 0.25 * 8 = 2 become 4 tanh(1 / 2). The first is 1 away."""
    batch = Batch([2], head_dim=8, sm_scale=0.5, soft_cap=4.0, alibi=True)
    batch.q[:] = batch.keys[0][:] = 1
    batch.with_values(q_scale=2.0, k_scale=0.25, alibi_slopes=np.full(8, 3, np.float32))
    np.testing.assert_allclose(kernels.run(batch)[1], 4 * np.tanh(0.5) + np.log1p(np.exp(-3)), rtol=2.0**-19)


def test_the_standard_slopes():
    np.testing.assert_allclose(np.log2(standard_slopes(8)), -np.arange(1, 9))
    np.testing.assert_allclose(np.log2(standard_slopes(6)), [-2, -4, -6, -8, -1, -3])


@each_kernel
@pytest.mark.parametrize("heads", [(1, 1), (6, 2), (12, 12), (40, 8), (71, 1)], ids=str)
def test_alibi_for_any_number_of_heads(kernels, heads):
    kernels.verify(Batch([200, 90], [1, 20], heads=heads, head_dim=64, alibi=True))


@each_kernel
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_alibi_far_into_a_context(kernels, dtype):
    """Scores climb by thousands from the first key to the last, and the near ones must stay precise."""
    kernels.verify(Batch([9000, 6000], [1, 9], heads=(8, 1), head_dim=64, alibi=True, dtype=dtype))


@each_kernel
@pytest.mark.parametrize("head_dim", [8, 72, 96, 192, 256, 512])
def test_rope_pairs_the_halves_of_any_head(kernels, head_dim):
    kernels.verify(MIXED.batch(head_dim=head_dim, head_dim_v=64, rope_theta=1e4, dtype="float16"))


@each_kernel
def test_rope_at_large_positions(kernels):
    """An angle computed in fp32 would be off by hundredths of a radian."""
    options = {"heads": (4, 1), "head_dim": 8, "form": "packed", "dtype": "float16", "sm_scale": 1.0}
    for tokens in (1, 5):
        kernels.verify(Batch([300_000], [tokens], window_left=30, rope_theta=5e5, **options))


@each_kernel
@pytest.mark.parametrize("dtype", DTYPES)
def test_sinks_of_any_dtype(kernels, dtype):
    kernels.verify(MIXED.batch(head_dim=64).with_sinks(dtype))


@each_path
def test_a_sink_counts_once(kernels, path):
    """With the mass of all the keys it halves the output, however they were split."""
    batch = Batch([1024] * len(path.kv_lens), path.qo_lens, causal=False).ramp()
    for values in batch.values:
        values[:] = 6
    batch.with_values(sinks=np.full(8, np.log(1024), np.float32))
    assert_rows(kernels.run(batch, **path.planning), [3] * len(batch.q), [2048] * len(batch.q))


@each_kernel
@pytest.mark.parametrize("tokens", [1, 4, 70])
def test_a_row_without_keys_has_its_sink_and_padding_has_none(kernels, tokens):
    batch = Batch([0, 2], [tokens, tokens + 2], padding=3).with_sinks()
    out, lse = kernels.run(batch)
    batch.check(kernels.backend, out, lse)
    assert (out[: 2 * tokens] == 0).all()
    np.testing.assert_allclose(lse[: 2 * tokens], [batch.head_values["sinks"]] * 2 * tokens, rtol=2.0**-22)


@each_kernel
@pytest.mark.parametrize("sink", [-np.inf, -1e30, -200, 60, 1e4])
def test_extreme_sinks(kernels, sink):
    kernels.verify(MIXED.batch().with_values(sinks=np.full(8, sink, np.float32)))


@each_kernel
@pytest.mark.parametrize("packed", [False, True], ids=["bool", "packed"])
def test_a_tree_mask_on_a_ramp(kernels, packed):
    """Four drafts after four keys: a root, its two children, and a child of the first."""
    batch = Batch([8], [4]).ramp().with_mask(4, packed)
    batch.values[0][4:] = np.reshape([5, 9, 15, 11], (4, 1, 1))
    batch.mask[:] = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]]
    assert_rows(kernels.run(batch), [3, 4, 5, 5], [5, 6, 6, 7])


@each_kernel
@pytest.mark.parametrize("packed", [False, True], ids=["bool", "packed"])
@pytest.mark.parametrize("width", [1, 7, 8, 9, 32, 33, 64, 129, 700, 1001])
def test_mask_widths(kernels, packed, width):
    kernels.verify(MIXED.batch(head_dim=64, causal=width % 2 == 1, sm_scale=0.4).with_mask(width, packed))


@each_path
def test_masks_that_hide_whole_rows_and_blocks(kernels, path):
    batch = path.batch(causal=False).with_mask(1600, packed=True, density=0.004)
    batch.mask[::3] = False
    path.verify(kernels, batch)
    path.verify(kernels, batch.with_sinks())


@on(views=True)
@pytest.mark.sanitizer
@pytest.mark.parametrize("packed", [False, True], ids=["bool", "packed"])
def test_strided_masks_sinks_slopes_and_scales(backend, packed):
    """The rows of the mask begin at odd addresses."""
    batch = MIXED.batch(alibi=True).with_mask(77, packed).with_sinks("float16").with_slopes().with_scales()
    inputs = batch.inputs()
    views = {"mask": backend.array(np.pad(inputs["mask"], [(0, 0), (1, 2)]))[:, 1:-2]}
    for name, values in batch.head_values.items():
        views[name] = backend.array(np.stack([np.full_like(values, np.nan), values], -1))[:, 1]
    results = batch.plan(backend).run(**moved(backend, inputs) | views, return_lse=True)
    batch.check(backend, *map(backend.float64, results))


@on(views=True)
def test_rope_inside_is_rope_outside(backend):
    """The two ops agree on the pairs, the frequencies and the direction."""
    batch = Batch([90], [20], dtype="float16", form="packed", rope_theta=5e5)
    q, k, v = map(backend.array, (batch.q, batch.keys[0], batch.values[0]))
    for x in (q, k):
        kernrt.rope(x, None, backend.array(np.arange(90 - len(x), 90, dtype=np.int32)), theta=5e5)
    results = kernrt.attention(q, k, v, causal=True, return_lse=True)
    # Outside, the rotated values are rounded on the CPU too.
    batch.check(type(backend)(on_gpu=True), *map(backend.float64, results))
