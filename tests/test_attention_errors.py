"""Attention refuses bad arguments by name, and works afterwards."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import kernrt
from attention_batches import E4M3, E5M2, STORAGE, Batch, moved
from backends import on

CONFIG = {"num_qo_heads": 8, "num_kv_heads": 2, "head_dim": 128, "dtype": "bfloat16"}
SUPPORTED = ".*8.* 256.* 512"


def small_batch(**options):
    return Batch([20, 5], [3, 1], **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_qo_heads": 10, "num_kv_heads": 4}, ValueError, "num_qo_heads is 10, expected a multiple of"),
        ({"num_qo_heads": 0}, ValueError, "num_qo_heads is 0"),
        ({"num_qo_heads": 2**32 + 8}, ValueError, "num_qo_heads is 4294967304"),
        ({"num_qo_heads": 2**70}, ValueError, "num_qo_heads"),
        ({"num_kv_heads": -2}, ValueError, "num_kv_heads is -2"),
        ({"num_kv_heads": 2.0}, TypeError, "num_kv_heads is 2.0"),
        ({"head_dim": "128"}, TypeError, "head_dim is '128'"),
        *(
            ({"head_dim": size}, ValueError, f"head_dim is {size}, expected {SUPPORTED}")
            for size in (0, -8, 4, 100, 264, 384, 520, 1024)
        ),
        *(
            ({"head_dim": size, "head_dim_v": size_v}, ValueError, f"head_dim_v is {size_v}, expected")
            for size, size_v in [(128, 0), (128, -128), (128, 60), (128, 2**32 + 128), (256, 512), (512, 264)]
        ),
        ({"head_dim_v": 128.0}, TypeError, "head_dim_v is 128.0"),
        ({"dtype": "float64"}, TypeError, "dtype is 'float64'"),
        ({"dtype": np.int8}, TypeError, "dtype is 'int8'"),
        ({"dtype": None}, TypeError, "dtype is"),
        ({"dtype": "float16,causal=1"}, TypeError, "dtype is"),
        ({"causal": "no"}, TypeError, "causal"),
        ({"causal": np.ones(2, bool)}, TypeError, "causal"),
        ({"layout": "nhd"}, ValueError, "layout is 'nhd'"),
        ({"sm_scale": "1"}, TypeError, "sm_scale"),
        *(({"sm_scale": scale}, ValueError, "sm_scale is") for scale in (0, -1.0, np.nan, np.inf)),
        ({"kv_dtype": "float16"}, TypeError, "kv_dtype is"),
        ({"kv_dtype": np.int8}, TypeError, "kv_dtype is"),
        ({"dtype": E4M3, "kv_dtype": E5M2}, TypeError, "kv_dtype is"),
        ({"dtype": E4M3, "kv_dtype": "bfloat16"}, TypeError, "kv_dtype is"),
        ({"out_dtype": "float16"}, TypeError, "out_dtype is"),
        ({"dtype": E4M3, "out_dtype": E4M3}, TypeError, "out_dtype is"),
        ({"dtype": E4M3, "out_dtype": "float32"}, TypeError, "out_dtype is"),
        ({"window_left": -2}, ValueError, "window_left is -2"),
        ({"window_left": 4.0}, TypeError, "window_left"),
        ({"soft_cap": "1"}, TypeError, "soft_cap"),
        *(({"soft_cap": cap}, ValueError, "soft_cap is") for cap in (-1.0, np.nan, np.inf)),
        ({"alibi": "yes"}, TypeError, "alibi"),
        ({"batch_invariant": 2}, TypeError, "batch_invariant"),
        ({"rope_theta": "1e4"}, TypeError, "rope_theta"),
        *(({"rope_theta": theta}, ValueError, "rope_theta is") for theta in (0, -1.0, np.nan, np.inf)),
        ({"rope_scale": 2.0}, ValueError, "rope_scale is 2"),
        *(
            ({"rope_theta": 1e4, "rope_scale": scale}, ValueError, "rope_scale is")
            for scale in (0, -1.0, np.nan, np.inf)
        ),
    ],
)
def test_bad_configuration(changes, error, message):
    with pytest.raises(error, match=f"^Attention: {message}"):
        kernrt.Attention(**CONFIG | changes)


def test_a_configuration_is_an_immutable_value(backend):
    attention = kernrt.Attention(**CONFIG)
    own_dtype = backend.array(np.zeros(1, ml_dtypes.bfloat16)).dtype
    spellings = [{"dtype": own_dtype}, {"dtype": ml_dtypes.bfloat16}, {"head_dim": np.int32(128)}]
    for same in [*spellings, {"kv_dtype": own_dtype}, {"out_dtype": own_dtype}, {"soft_cap": 0}]:
        assert {attention} == {kernrt.Attention(**CONFIG | same)}
    assert attention != dataclasses.replace(attention, causal=True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        attention.causal = True


def assert_each_refused(backend, op, call, good, cases):
    """A case is the arguments to replace, the error, and how its message goes on after the op's name."""
    good = moved(backend, good)
    for changes, error, message in cases:
        with pytest.raises(error, match=f"^{op}: {message}"):
            call(**good | moved(backend, changes))


def test_bad_arguments_of_plan(backend):
    batch = small_batch()
    lens, indptr, plan = batch.kv_lens, batch.qo_indptr, batch.plan(backend, promises=True)
    three = {"kv_lens": np.ones(3, np.int32), "qo_indptr": np.arange(4, dtype=np.int32)}
    cases = [
        ({"kv_lens": [20, 5]}, TypeError, "kv_lens has type list"),
        ({"kv_lens": None}, TypeError, "kv_lens has type NoneType"),
        ({"kv_lens": lens.astype(np.float32)}, TypeError, "kv_lens has dtype float32"),
        ({"kv_lens": lens.astype(np.int16)}, TypeError, "kv_lens has dtype int16"),
        ({"kv_lens": lens[None]}, ValueError, r"kv_lens has shape \[1, 2\]"),
        ({"kv_lens": np.array(5, np.int32)}, ValueError, r"kv_lens has shape \[\]"),
        ({"qo_indptr": [0, 3, 4]}, TypeError, "qo_indptr has type list"),
        ({"qo_indptr": indptr[1:]}, ValueError, r"qo_indptr has shape \[2\]"),
        ({"qo_indptr": indptr.astype(np.uint8)}, TypeError, "qo_indptr has dtype uint8"),
        ({"max_tokens": None}, ValueError, "max_tokens is missing"),
        ({"max_tokens": 4.0}, TypeError, "max_tokens has type float"),
        ({"max_tokens": np.array(4, np.int32)}, TypeError, "max_tokens has type"),
        ({"max_tokens": -1}, ValueError, "max_tokens is -1"),
        ({"max_tokens": 2**50}, ValueError, f"max_tokens is {2**50}"),
        ({"max_tokens": np.int32(2**31 - 1)}, ValueError, f"max_tokens is {2**31 - 1}"),
        ({"qo_indptr": None, "max_tokens": 1}, ValueError, "max_tokens is 1"),
        ({"qo_indptr": None, "max_qo_len": 0}, ValueError, "max_qo_len is 0"),
        ({"max_qo_len": -1}, ValueError, "max_qo_len is -1"),
        ({"max_kv_len": "long"}, TypeError, "max_kv_len has type str"),
        ({"max_kv_len": 2**70}, TypeError, "max_kv_len"),
        ({"out": lens}, TypeError, "out has type"),
        ({"out": small_batch(causal=False).plan(backend)}, ValueError, "out was made for"),
        ({"out": plan, "max_tokens": 5}, ValueError, "max_tokens is 5"),
        ({"out": plan, "max_kv_len": 21}, ValueError, "max_kv_len is 21"),
        ({"out": plan, **three}, ValueError, "kv_lens has 3 requests"),
    ]
    assert_each_refused(
        backend, "plan(_update)?", batch.attention().plan, batch.lengths() | batch.bounds(), cases
    )
    batch.check(backend, *batch.run(backend, plan))


def test_bad_arguments_of_run(backend):
    batch = small_batch()
    good, plan = batch.inputs() | batch.outputs(), batch.plan(backend)
    q, k, v, table, out, lse = good.values()
    cases = [
        ({"q": None}, TypeError, "q has type NoneType"),
        ({"q": q[0]}, ValueError, r"q has shape \[8, 128\]"),
        ({"q": q[:, :4]}, ValueError, r"q has shape \[4, 4, 128\]"),
        ({"q": q[..., :64]}, ValueError, r"q has shape \[4, 8, 64\]"),
        ({"q": np.concatenate([q, q])}, ValueError, "q has 8 tokens"),
        ({"q": q.astype(np.float16)}, TypeError, "q has dtype float16, expected bfloat16"),
        ({"k": None}, TypeError, "k is missing"),
        ({"k": 1.0}, TypeError, "k has type float"),
        ({"k": k.view(np.int16)}, TypeError, "k has dtype int16"),
        ({"k": k.swapaxes(1, 2)}, ValueError, "k has shape"),
        ({"k": k[:, :0], "v": v[:, :0]}, ValueError, "the page size of k is 0"),
        ({"v": v[1:]}, ValueError, "v has shape"),
        ({"v": v.astype(np.float32)}, TypeError, "v has dtype float32"),
        ({"page_table": None}, ValueError, "k has shape .* no page_table"),
        ({"page_table": table.tolist()}, TypeError, "page_table has type list"),
        ({"page_table": table[0]}, ValueError, "page_table has shape"),
        ({"page_table": table.astype(np.float32)}, TypeError, "page_table has dtype"),
        ({"page_indptr": batch.qo_indptr}, ValueError, "page_table has shape .* since page_indptr"),
        ({"page_table": table[0], "page_indptr": table}, ValueError, "page_indptr has shape"),
        (
            {"k": k[0], "v": v[0], "page_table": None, "page_indptr": table[0]},
            ValueError,
            "page_indptr is given",
        ),
        ({"out": out[1:]}, ValueError, "out has shape"),
        ({"out": out.astype(np.float32)}, TypeError, "out has dtype"),
        ({"lse": lse.T}, ValueError, "lse has shape"),
        ({"lse": lse.astype(np.float16)}, TypeError, "lse has dtype"),
        ({"lse": True}, TypeError, "lse has type bool"),
    ]
    assert_each_refused(backend, "plan_run", plan.run, good, cases)
    batch.check(backend, *batch.run(backend, plan))


def test_bad_arguments_of_attention(backend):
    batch = Batch([20], [3], causal=False)
    good = {"q": batch.q, "k": batch.keys[0], "v": batch.values[0]}
    q, k, v = good.values()
    cases = [
        ({"q": q[0]}, ValueError, "q has shape"),
        ({"q": q[:, :7]}, ValueError, "num_qo_heads is 7"),
        (
            {"q": q[..., :100], "k": k[..., :100], "v": v[..., :100]},
            ValueError,
            f"head_dim is 100, expected {SUPPORTED}",
        ),
        ({"q": q.view(np.int16)}, TypeError, "q has dtype int16"),
        ({"k": k[None]}, ValueError, "k has shape"),
        ({"k": k.astype(np.float16)}, TypeError, "k has dtype float16"),
        ({"v": v[1:]}, ValueError, "v has shape"),
        ({"causal": "yes"}, TypeError, "causal has type str"),
        ({"causal": None}, TypeError, "causal has type NoneType"),
        ({"causal": np.array(True)}, TypeError, "causal"),
        ({"sm_scale": 0.0}, ValueError, "sm_scale is 0"),
        ({"sm_scale": np.ones(1, np.float32)}, TypeError, "sm_scale has type"),
        ({"layout": "NDH"}, ValueError, "layout is 'NDH'"),
        ({"layout": "NHD\0"}, TypeError, "layout"),
        ({"layout": 0}, TypeError, "layout has type int"),
    ]
    assert_each_refused(backend, "attention", kernrt.attention, good, cases)
    batch.check(backend, backend.float64(kernrt.attention(**moved(backend, good))))


def test_bad_options_of_run_and_attention(backend):
    batch = Batch([20], [3], kv_dtype=E4M3, alibi=True, form="packed")
    heads, mask = np.ones(8, np.float32), np.ones((3, 12), bool)
    bits = np.packbits(mask, -1)
    cases = [
        ({"v": batch.values[0].astype(STORAGE[E5M2])}, TypeError, "v has dtype float8_e5m2"),
        ({"out": batch.q.astype(STORAGE[E4M3])}, TypeError, "out has dtype float8_e4m3fn"),
        ({"mask": mask.tolist()}, TypeError, "mask has type list"),
        ({"mask": mask.astype(np.float32)}, TypeError, "mask has dtype float32"),
        ({"mask": mask.astype(np.int8)}, TypeError, "mask has dtype int8"),
        ({"mask": mask[0]}, ValueError, "mask has shape"),
        ({"mask": mask[1:]}, ValueError, "mask has shape"),
        ({"mask": mask, "mask_width": 11}, ValueError, "mask"),
        ({"mask": bits, "mask_width": 8}, ValueError, "mask"),
        ({"mask": bits, "mask_width": 17}, ValueError, "mask"),
        ({"mask": bits, "mask_width": -1}, ValueError, "mask_width is -1"),
        ({"mask": bits, "mask_width": 12.0}, TypeError, "mask_width"),
        ({"mask_width": 12}, ValueError, "mask_width"),
        ({"sinks": 0.0}, TypeError, "sinks has type float"),
        ({"sinks": heads[:2]}, ValueError, "sinks has shape"),
        ({"sinks": heads[None]}, ValueError, "sinks has shape"),
        ({"sinks": heads.astype(np.int32)}, TypeError, "sinks has dtype int32"),
        ({"alibi_slopes": heads[:2]}, ValueError, "alibi_slopes has shape"),
        ({"alibi_slopes": heads.astype(np.float16)}, TypeError, "alibi_slopes has dtype float16"),
        ({"q_scale": heads[:2]}, ValueError, "q_scales? has shape"),
        ({"k_scale": heads}, ValueError, "k_scales? has shape"),
        ({"v_scale": heads}, ValueError, "v_scales? has shape"),
        ({"v_scale": heads[:2].astype(np.float16)}, TypeError, "v_scales? has dtype float16"),
        ({"k_scale": "1"}, TypeError, "k_scale"),
        *(
            ({f"{x}_scale": bad}, ValueError, f"{x}_scale is")
            for x in "qkv"
            for bad in (-1.0, np.nan, np.inf)
        ),
    ]
    good, plan = {"q": batch.q, "k": batch.keys[0], "v": batch.values[0]}, batch.plan(backend)
    wide_keys = ({"k": batch.keys[0].astype(batch.q.dtype)}, TypeError, "k has dtype bfloat16")
    assert_each_refused(backend, "plan_run", plan.run, good, [*cases, wide_keys])
    without_alibi = ({"alibi_slopes": heads}, ValueError, "alibi_slopes is given")
    assert_each_refused(
        backend, "plan_run", Batch([20], [3], kv_dtype=E4M3).plan(backend).run, good, [without_alibi]
    )
    cases += [
        ({"alibi_slopes": heads, "alibi": False}, *without_alibi[1:]),
        ({"window_left": -2}, ValueError, "window_left is -2"),
        ({"soft_cap": -1.0}, ValueError, "soft_cap is -1"),
        ({"rope_theta": 0.0}, ValueError, "rope_theta is 0"),
        ({"rope_scale": 2.0}, ValueError, "rope_scale is 2"),
        ({"out_dtype": "float16"}, TypeError, "out"),
        ({"block": (2, 2)}, (TypeError, ValueError), "block"),
    ]
    assert_each_refused(backend, "attention", kernrt.attention, good | {"alibi": True}, cases)
    batch.check(backend, *batch.run(backend, plan))


def test_bad_prefixes(backend):
    batch = small_batch().with_prefixes([[0, 2], [0, 2]], [[2], [4]])
    (indptr, lens), plan = batch.prefixes.values(), batch.plan(backend)
    blocks = small_batch().with_blocks((2, 4))
    either = (TypeError, ValueError)
    cases = [
        ({"prefix_lens": None}, either, "prefix_"),
        ({"prefix_indptr": None}, either, "prefix_"),
        ({"prefix_lens": lens.tolist()}, TypeError, "prefix_lens has type list"),
        ({"prefix_lens": lens.astype(np.float32)}, TypeError, "prefix_lens has dtype float32"),
        ({"prefix_indptr": indptr.astype(np.int16)}, TypeError, "prefix_indptr has dtype int16"),
        ({"prefix_lens": indptr}, ValueError, r"prefix_\w+ has shape"),
        ({"prefix_lens": lens[:1]}, ValueError, r"prefix_\w+ has shape"),
        ({"prefix_lens": lens[None], "prefix_indptr": indptr[None]}, ValueError, r"prefix_\w+ has shape"),
        (blocks.pattern() | blocks.bounds(), ValueError, ".*(block.*prefix|prefix.*block)"),
        ({"out": plan, "prefix_lens": lens[:1], "prefix_indptr": indptr[:1]}, ValueError, ".*prefix"),
        ({"out": plan, "prefix_lens": None, "prefix_indptr": None}, either, ".*prefix"),
        ({"out": small_batch().plan(backend)}, ValueError, ".*prefix"),
    ]
    good = batch.lengths() | batch.bounds()
    assert_each_refused(backend, "plan(_update)?", batch.attention().plan, good, cases)
    with pytest.raises(ValueError, match="batch_invariant"):
        small_batch(batch_invariant=True).attention().plan(**moved(backend, good))
    batch.check(backend, *batch.run(backend, plan))


def test_bad_blocks(backend):
    batch = small_batch().with_blocks((2, 4))
    (indptr, indices), plan = batch.pattern().values(), batch.plan(backend)
    either = (TypeError, ValueError)
    cases = [
        *(({name: None}, either, "block") for name in ("block", "block_indptr", "block_indices")),
        *(({"block": block}, ValueError, "block") for block in [(0, 4), (2, 0), (-2, 4), (0, 0)]),
        *(({"block": block}, either, "block") for block in [4, (2,), (2, 4, 1), (2.0, 4), "24"]),
        ({"block_indptr": indptr[None]}, ValueError, "block_indptr has shape"),
        ({"block_indptr": indptr[:0]}, ValueError, "block_indptr has shape"),
        ({"block_indices": indices[None]}, ValueError, "block_indices has shape"),
        ({"block_indices": indices.tolist()}, TypeError, "block_indices has type list"),
        ({"block_indices": indices.astype(np.float32)}, TypeError, "block_indices has dtype float32"),
        ({"out": plan, "block": (2, 8)}, ValueError, "block"),
        ({"out": plan, "block_indptr": np.pad(indptr, (0, 1), "edge")}, ValueError, "block_indptr"),
        ({"out": plan, "block_indices": np.pad(indices, (0, 1))}, ValueError, "block_indices"),
        ({"out": plan, "block_indptr": None, "block_indices": None}, either, "block"),
        ({"out": small_batch().plan(backend)}, ValueError, "block"),
    ]
    good = batch.lengths() | batch.bounds()
    assert_each_refused(backend, "plan(_update)?", batch.attention().plan, good, cases)
    batch.check(backend, *batch.run(backend, plan))


def test_bad_widths_of_values(backend):
    batch = Batch([20], [3], head_dim=192, head_dim_v=128, causal=False, form="packed")
    good = {"q": batch.q, "k": batch.keys[0], "v": batch.values[0]}
    q, k, v = good.values()
    cases = [
        ({"k": v}, ValueError, r"k has shape \[20, 2, 128\]"),
        ({"v": v[1:]}, ValueError, r"v has shape \[19, 2, 128\]"),
        ({"v": v[:, :1]}, ValueError, r"v has shape \[20, 1, 128\]"),
        ({"out": q}, ValueError, r"out has shape \[3, 8, 192\], expected a last axis of head_dim_v = 128"),
    ]
    plan = batch.plan(backend)
    wide_values = ({"v": k}, ValueError, r"v has shape \[20, 2, 192\], expected .* head_dim_v = 128")
    assert_each_refused(backend, "plan_run", plan.run, good, [*cases, wide_values])
    cases.append(({"v": v[..., :60]}, ValueError, "head_dim_v is 60"))
    assert_each_refused(backend, "attention", kernrt.attention, good, cases)
    batch.check(backend, *batch.run(backend, plan))


@on(views=True)
def test_bad_views(backend):
    batch = Batch([4], [4], heads=(2, 2), form="packed")
    plan, inputs = batch.plan(backend), moved(backend, batch.inputs())
    spaced = backend.array(np.repeat(batch.q, 2, -1))[..., ::2]
    with pytest.raises(ValueError, match="q has stride 2 on its last axis"):
        plan.run(**inputs | {"q": spaced})
    with pytest.raises(ValueError, match=r"out .* k"):
        plan.run(**inputs, out=inputs["k"][:4])
    rows = backend.array(np.concatenate([batch.q, batch.q]))
    with pytest.raises(ValueError, match="out is written, and overlaps q"):
        plan.run(**inputs | {"q": rows[:4]}, out=rows[1:5])
    batch.check(backend, *batch.run(backend, plan))


@on(views=True)
def test_unaligned_rows_work_on_the_cpu_alone(backend):
    batch = small_batch()
    plan, inputs = batch.plan(backend), moved(backend, batch.inputs())
    inputs["q"] = backend.array(np.pad(batch.q, [(0, 0), (0, 0), (1, 0)]))[..., 1:]
    if backend.on_gpu:
        with pytest.raises(ValueError, match="q has rows that do not start at multiples of 16 bytes"):
            plan.run(**inputs)
    else:
        batch.check(backend, backend.float64(plan.run(**inputs)))


@on(gpu=True)
def test_float32_is_refused_on_a_gpu(backend):
    with pytest.raises(TypeError, match="dtype is float32, expected float16 or bfloat16 on a GPU"):
        small_batch(dtype="float32").run(backend)
    small_batch().verify(backend)
