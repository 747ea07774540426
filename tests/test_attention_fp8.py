"""FP8 caches, attention wholly in FP8, and scales."""

import numpy as np
import pytest

import kernrt
from attention_batches import E4M3, E5M2, HEAD_DIMS, STORAGE, Batch, moved
from attention_bounds import FP8_SUM_KEYS, FP8_SUM_STEP
from attention_paths import MIXED, assert_rows, each_gpu_kernel, each_kernel, each_path
from backends import FP8_DTYPES, ROUNDING, on

fp8_dtypes = pytest.mark.parametrize("fp8", FP8_DTYPES)
head_dims = pytest.mark.parametrize(("head_dim", "head_dim_v"), HEAD_DIMS)
where_fp8_is = pytest.mark.parametrize("dtypes", [{"kv_dtype": E4M3}, {"dtype": E4M3}], ids=["cache", "all"])
SCALES = ["q_scale", "k_scale", "v_scale"]


@each_path
@head_dims
def test_fp8_caches(kernels, path, head_dim, head_dim_v):
    sizes = {"head_dim": head_dim, "head_dim_v": head_dim_v}
    for dtype, kv_dtype in [("bfloat16", E4M3), ("float16", E5M2)]:
        path.verify(kernels, path.batch(dtype=dtype, kv_dtype=kv_dtype, **sizes).with_scales())


@each_path
@head_dims
def test_everything_in_fp8(kernels, path, head_dim, head_dim_v):
    sizes = {"head_dim": head_dim, "head_dim_v": head_dim_v}
    path.verify(kernels, path.batch(dtype=E4M3, sm_scale=0.2, padding=2, **sizes).with_scales())


@each_kernel
@fp8_dtypes
@pytest.mark.parametrize("wide", ["float16", "bfloat16"])
@pytest.mark.parametrize("causal", [False, True])
def test_every_pair_of_dtypes(kernels, fp8, wide, causal):
    kernels.verify(MIXED.batch(dtype=wide, kv_dtype=fp8, causal=causal))
    kernels.verify(MIXED.batch(dtype=fp8, out_dtype=wide, causal=causal))


@on(gpu=False)
@fp8_dtypes
def test_an_fp8_cache_under_float32(backend, fp8):
    MIXED.batch(dtype="float32", kv_dtype=fp8).with_scales().verify(backend)


@fp8_dtypes
def test_fp8_from_every_framework(backend, fp8):
    for dtypes in ({"kv_dtype": fp8}, {"dtype": fp8}, {"dtype": fp8, "out_dtype": "float16"}):
        batch = Batch([300], [20], form="packed", **dtypes).with_scales()
        batch.verify_unplanned(backend)
        out = backend.numpy(batch.plan(backend).run(**moved(backend, batch.inputs())))
        assert out.dtype == STORAGE[batch.out_dtype]
        batch.check(backend, out.astype(np.float64))


@each_kernel
@where_fp8_is
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(
    ("form", "page_size"), [("rows", 1), ("csr", 5), ("rows", 8), ("csr", 48), ("rows", 256), ("packed", 1)]
)
def test_fp8_in_every_form_of_cache(kernels, dtypes, layout, form, page_size):
    options = {"form": form, "page_size": page_size, "layout": layout, "sm_scale": 0.25}
    kernels.verify(Batch([1003, 64, 0, 5, 200, 333], [9, 64, 10, 11, 33, 1], **options, **dtypes), ctas=3)


@each_path
@where_fp8_is
def test_fp8_with_a_window_and_sinks(kernels, path, dtypes):
    path.verify(kernels, path.batch(window_left=150, sm_scale=0.25, **dtypes).with_sinks().with_scales())


@each_kernel
@pytest.mark.parametrize(
    "options", [{"soft_cap": 3.0}, {"alibi": True}, {"rope_theta": 1e4}, {"batch_invariant": True}], ids=str
)
def test_options_that_keep_fp8_from_rounding_its_weights(kernels, options):
    kernels.verify(MIXED.batch(dtype=E4M3, out_dtype="float16", **options).with_scales())


@each_kernel
@fp8_dtypes
@pytest.mark.parametrize("wide", ["float16", "bfloat16"])
@pytest.mark.parametrize("group", [4, 256], ids=["short", "long"])
def test_every_finite_value_is_widened_exactly(kernels, fp8, wide, group):
    """Subnormal ones too. A lone key has weight 1, and a one-hot query scores one of its channels."""
    codes = np.arange(256, dtype=np.uint8).view(STORAGE[fp8])
    codes[~np.isfinite(codes.astype(np.float32))] = 0
    batch = Batch(
        [1] * (256 // group), heads=(group, 1), head_dim=256, dtype=wide, kv_dtype=fp8, sm_scale=1.0
    )
    batch.keys = batch.values = [codes.reshape(1, 1, 256)] * len(batch.q)
    exact, out = codes.astype(np.float64), kernels.run(batch.with_values(q_scale=0.0))[0]
    np.testing.assert_array_equal(out, np.broadcast_to(exact, out.shape))
    batch.q[:] = np.eye(256).reshape(batch.q.shape)
    lse = kernels.run(batch.with_values(q_scale=1.0))[1]
    np.testing.assert_allclose(lse.ravel(), exact, rtol=2.0**-21, atol=2.0**-21)


@each_kernel
@where_fp8_is
def test_values_that_fill_the_range_of_e4m3(kernels, dtypes):
    """As a quantiser leaves them: sums of stored values overflow float16 unless they are scaled first."""
    narrow_q = "dtype" in dtypes
    batch = MIXED.batch(**dtypes | {"out_dtype" if narrow_q else "dtype": "float16"})
    for array in [batch.q] * narrow_q + batch.keys + batch.values:
        array[:] = (array.astype(np.float32) * 128).clip(-448, 448)
    kernels.verify(batch.with_values(q_scale=2.0**-7 if narrow_q else 1.0, k_scale=2.0**-7, v_scale=2.0**-7))


@each_kernel
@pytest.mark.parametrize("tokens", [1, 40])
def test_each_key_meets_its_own_value(kernels, rng, tokens):
    """FP8 tensor cores need V transposed and the keys permuted. Here one key decides each row."""
    batch = Batch([300] * 3, [tokens] * 3, dtype=E4M3, causal=False, sm_scale=1.0)
    expected = []
    for request, (keys, values) in enumerate(zip(batch.keys, batch.values, strict=True)):
        keys[:] = rng.choice([-1.0, 1.0], keys.shape)
        chosen = rng.permutation(8 * tokens).reshape(tokens, 8) % 300, np.arange(8) // 4
        batch.q[batch.rows_of(request)] = keys[chosen]
        expected.append(values[chosen].astype(np.float64))
    rounding = batch.arithmetic(kernels.backend, 0, kernels.portable).weight_errors[0] + ROUNDING["bfloat16"]
    np.testing.assert_allclose(kernels.run(batch)[0], np.concatenate(expected), rtol=rounding, atol=2.0**-40)


@each_kernel
@pytest.mark.parametrize("out_dtype", ["float16", "bfloat16"])
def test_scores_that_leap_in_fp8(kernels, out_dtype):
    """e4m3 weights have little range to spare above a reference that is not the maximum."""
    batch = Batch([700, 500], [40, 33], heads=(4, 1), dtype=E4M3, out_dtype=out_dtype, sm_scale=0.125)
    batch.q[..., 0] = [8, 2, 0, -8]
    for keys in batch.keys:
        keys[..., 0] = 0
        for key, score in [(9, 3), (200, 7), (270, 13), (400, 40), (len(keys) - 20, 48)]:
            keys[key : key + 3, :, 0] = score
    kernels.verify(batch, ctas=1)


@each_kernel
@pytest.mark.parametrize("spread", [0, 1], ids=["equal weights", "random weights"])
def test_a_long_context_is_not_biased(kernels, rng, spread):
    """Left in the tensor cores' 13 bits, a sum of 32,768 like terms would stop growing. One CTA takes all."""
    options = {"heads": (4, 1), "head_dim": 64, "causal": False, "out_dtype": "float16"}
    batch = Batch([32768], [5], dtype=E4M3, **options)
    batch.q[:] = batch.q.astype(np.float32) * spread
    batch.values[0][:] = rng.uniform(1, 2, batch.values[0].shape)
    out, lse = kernels.run(batch, ctas=1)
    batch.check(kernels.backend, out, lse, portable=kernels.portable)
    # The weights do not depend on the values, so the mean over rows and channels is that of v.
    bias = out.mean() / batch.values[0].astype(np.float64).mean() - 1
    # A block's partial sums average half its total, and a truncation half a step.
    assert abs(bias) <= FP8_SUM_KEYS * FP8_SUM_STEP / 4 + ROUNDING["float16"]


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize("scale", [0.5, np.float32([0.5]), np.float32([0.5, 0.5])], ids=["number", "1", "2"])
def test_v_scale_at_every_entry_point(backend, tokens, scale):
    def halved_twos(form):
        batch = Batch([64], [tokens], kv_dtype=E4M3, causal=False, form=form).ramp()
        batch.values[0][:] = 2
        return batch.with_values(v_scale=scale)

    results = [halved_twos(form).run(backend) for form in ("rows", "csr", "packed")]
    unplanned = kernrt.attention(**moved(backend, halved_twos("packed").unplanned()), return_lse=True)
    for each in [*results, map(backend.float64, unplanned)]:
        assert_rows(each, [1] * tokens, [64] * tokens)


@each_kernel
@pytest.mark.parametrize("kind", ["number", "one", "heads"])
@pytest.mark.parametrize("dtype", ["bfloat16", E4M3])
def test_each_scale_alone(kernels, kind, dtype):
    for kinds in [(kind, None, None), (None, kind, None), (None, None, kind)]:
        kernels.verify(MIXED.batch(dtype=dtype, head_dim=64).with_scales(*kinds))


@each_kernel
@pytest.mark.parametrize("name", SCALES)
@pytest.mark.parametrize("dtype", ["bfloat16", E4M3])
def test_a_scale_of_zero(kernels, name, dtype):
    """Hidden keys stay hidden, though 0 times -inf is NaN."""
    batch = MIXED.batch(dtype=dtype, window_left=100).with_scales()
    batch.head_values[name][1] = 0
    kernels.verify(batch)
    kernels.verify(batch.with_values(**{name: 0.0}))


def with_a_bad_scale(batch, name, value):
    """The arguments, and the query heads concerned."""
    scales = batch.head_values[name].copy()
    scales[1] = value
    return {name: scales}, np.arange(8) // (8 // len(scales)) == 1


@on(gpu=False)
@pytest.mark.parametrize("name", SCALES)
def test_the_cpu_raises_for_a_bad_scale(backend, name):
    batch = MIXED.batch(kv_dtype=E4M3).with_scales()
    for value in (-1, np.nan, np.inf):
        with backend.raises_for_bad_values(name):
            batch.run(backend, **with_a_bad_scale(batch, name, value)[0])
    batch.verify(backend)


@each_gpu_kernel
@pytest.mark.parametrize("name", SCALES)
@pytest.mark.parametrize("options", [{"kv_dtype": E4M3}, {"dtype": E4M3}, {"soft_cap": 3.0}], ids=str)
def test_a_gpu_marks_the_heads_of_a_bad_scale(kernels, name, options):
    batch = Batch([900, 40, 1200, 70], [1, 3, 40, 33], **options).with_scales().with_sinks()
    plan = kernels.plan(batch)
    right, _ = batch.run(kernels.backend, plan)
    for value in (-1, np.nan, np.inf):
        arguments, concerned = with_a_bad_scale(batch, name, value)
        out, lse = batch.run(kernels.backend, plan, **arguments, **batch.outputs(fill=7))
        assert np.isnan(out[:, concerned]).all(), value
        assert not np.isnan(lse[:, ~concerned]).any(), value
        out[:, concerned] = right[:, concerned]
        batch.check(kernels.backend, out, portable=kernels.portable)


@fp8_dtypes
def test_narrow_dtypes_are_read_as_numbers_and_their_bytes_are_refused(backend, fp8):
    ones = np.ones((3, 2, 64), STORAGE[fp8])
    arrays = dict.fromkeys("qkv", ones)
    out, lse = map(backend.float64, kernrt.attention(**moved(backend, arrays), return_lse=True))
    assert (out == 1).all()
    np.testing.assert_allclose(lse, 8 + np.log(3), rtol=2.0**-21)
    for name in arrays:
        with pytest.raises(TypeError, match=f"attention: {name} has dtype uint8"):
            kernrt.attention(**moved(backend, arrays | {name: ones.view(np.uint8)}))


@on(views=True)
@pytest.mark.parametrize(("head_dim", "alignment"), [(64, 16), (72, 8)])
def test_the_alignment_of_fp8_rows(backend, head_dim, alignment):
    batch = MIXED.batch(head_dim=head_dim, kv_dtype=E4M3)
    plan, inputs = batch.plan(backend), batch.inputs()
    for shift in (alignment, alignment // 2):
        shifted = np.concatenate([inputs["k"][..., :shift], inputs["k"], inputs["k"][..., :shift]], -1)
        arguments = moved(backend, inputs) | {"k": backend.array(shifted)[..., shift:-shift]}
        if backend.on_gpu and shift < alignment:
            with pytest.raises(ValueError, match=f"k has rows that do not start at multiples of {alignment}"):
                plan.run(**arguments)
        else:
            batch.check(backend, backend.float64(plan.run(**arguments)))


@each_gpu_kernel
@pytest.mark.sanitizer
@where_fp8_is
@pytest.mark.parametrize("page_size", [16, 5])
def test_fp8_in_a_small_batch(kernels, dtypes, page_size):
    batch = Batch([1100, 150, 20, 70, 3], [9, 1, 40, 2, 9], heads=(4, 1), page_size=page_size, **dtypes)
    kernels.verify(batch.with_scales(), ctas=4)
