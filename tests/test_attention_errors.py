"""Attention refuses bad arguments by name, and works afterwards."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import kernrt
from attention_batches import Batch, moved
from backends import on

CONFIG = {"num_qo_heads": 8, "num_kv_heads": 2, "head_dim": 128, "dtype": "bfloat16"}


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
            ({"head_dim": size}, ValueError, f"head_dim is {size}, expected 64, 128 or 256")
            for size in (0, 72, 80, 96, 192, 512)
        ),
        *(
            ({"head_dim": size, "head_dim_v": size_v}, ValueError, message)
            for size, size_v, message in [
                (128, 64, "head_dim_v is 64, expected head_dim = 128, or 128 with a head_dim of 192"),
                (256, 128, "head_dim_v is 128, expected head_dim = 256"),
                (128, 192, "head_dim_v is 192"),
                (128, 0, "head_dim_v is 0"),
                (128, -128, "head_dim_v is -128"),
                (128, 2**32 + 128, "head_dim_v is 4294967424"),
                (192, 192, "head_dim is 192, expected .* 192 with a head_dim_v of 128"),
                (192, 64, "head_dim is 192, expected .* 192 with a head_dim_v of 128"),
            ]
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
    ],
)
def test_bad_configuration(changes, error, message):
    with pytest.raises(error, match=f"^Attention: {message}"):
        kernrt.Attention(**CONFIG | changes)


def test_a_configuration_is_an_immutable_value(backend):
    attention = kernrt.Attention(**CONFIG)
    own_dtype = backend.array(np.zeros(1, ml_dtypes.bfloat16)).dtype
    for same in ({"dtype": own_dtype}, {"dtype": ml_dtypes.bfloat16}, {"head_dim": np.int32(128)}):
        assert {attention} == {kernrt.Attention(**CONFIG | same)}
    assert attention != dataclasses.replace(attention, causal=True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        attention.causal = True


def on_backend(backend, arguments):
    return {
        name: backend.array(each) if isinstance(each, np.ndarray) else each
        for name, each in arguments.items()
    }


def assert_each_refused(backend, op, call, good, cases):
    """A case is the arguments to replace, the error, and how its message goes on after the op's name."""
    good = on_backend(backend, good)
    for changes, error, message in cases:
        with pytest.raises(error, match=f"^{op}: {message}"):
            call(**good | on_backend(backend, changes))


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
        ({"q": q[..., :96], "k": k[..., :96], "v": v[..., :96]}, ValueError, "head_dim is 96"),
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
    cases += [
        ({"v": k}, ValueError, "head_dim is 192, expected .* 192 with a head_dim_v of 128"),
        ({"q": q[..., :128], "k": v, "v": v[..., :64]}, ValueError, r"v has shape \[20, 2, 64\]"),
    ]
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
