"""MLA refuses bad arguments by name, and works afterwards."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import kernrt
from attention_batches import E4M3, STORAGE, Batch
from backends import on
from kernrt._declarations import DECLARATIONS
from kernrt._library import native
from mla_batches import LatentBatch, moved, parts

CONFIG = {"num_heads": 16, "dtype": "bfloat16", "sm_scale": 0.1}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *(
            ({"num_heads": n}, ValueError, f"num_heads is {n}, expected 1 to 128")
            for n in (0, 129, 2**32 + 8)
        ),
        ({"num_heads": 16.0}, TypeError, "num_heads is 16.0"),
        ({"dtype": "float64"}, TypeError, "dtype is 'float64'"),
        ({"dtype": None}, TypeError, "dtype is"),
        ({"dtype": E4M3}, TypeError, "dtype is 'float8_e4m3fn', expected .* only kv_dtype may be FP8"),
        ({"kv_dtype": "float16"}, TypeError, "kv_dtype is 'float16', expected bfloat16"),
        ({"kv_dtype": np.int8}, TypeError, "kv_dtype is 'int8'"),
        ({"sm_scale": None}, TypeError, "sm_scale has type NoneType, expected a number"),
        *(({"sm_scale": scale}, ValueError, "sm_scale is") for scale in (0, -1.0, np.nan, np.inf)),
        ({"causal": "no"}, TypeError, "causal is 'no', expected a bool"),
        ({"batch_invariant": 2}, TypeError, "batch_invariant is 2, expected a bool"),
        ({"_tuning": (("cluster", 2),)}, ValueError, "the configuration names '_cluster'"),
    ],
    ids=str,
)
def test_bad_configurations(changes, error, message):
    with pytest.raises(error, match=f"^MLA: {message}"):
        kernrt.MLA(**CONFIG | changes)


def test_a_configuration_is_a_value():
    mla = kernrt.MLA(**CONFIG)
    same = kernrt.MLA(num_heads=np.int64(16), dtype=ml_dtypes.bfloat16, sm_scale=0.1, kv_dtype="bfloat16")
    assert mla == same and hash(mla) == hash(same)
    assert mla != dataclasses.replace(mla, causal=False)
    with pytest.raises(dataclasses.FrozenInstanceError):
        mla.num_heads = 8


def test_the_defaults_are_the_declared_ones():
    declared = {argument.name: argument.default for argument in DECLARATIONS["mla_config"].arguments}
    mla = kernrt.MLA(**CONFIG)
    assert (mla.causal, mla.batch_invariant) == (declared["causal"], declared["batch_invariant"])


def test_bad_plans(backend):
    mla, lengths = kernrt.MLA(**CONFIG), backend.array(np.int32([20, 5]))
    plan, attention = mla.plan(lengths), Batch([20, 5]).attention()
    with pytest.raises(ValueError, match="plan: max_tokens is missing"):
        mla.plan(lengths, qo_indptr=backend.array(np.int32([0, 1, 2])))
    with pytest.raises(TypeError, match=r"plan: out has type Plan, expected a kernrt.MLAPlan"):
        mla.plan(lengths, out=attention.plan(lengths))
    with pytest.raises(TypeError, match=r"plan: out has type MLAPlan, expected a kernrt.Plan"):
        attention.plan(lengths, out=plan)
    with pytest.raises(ValueError, match="plan: out was made for mla:num_heads=16"):
        dataclasses.replace(mla, num_heads=8).plan(lengths, out=plan)
    with pytest.raises(ValueError, match="kv_lens has 3 requests, expected at most the plan's 2"):
        mla.plan(backend.array(np.int32([1, 2, 3])), out=plan)


def zeros(*shape, dtype="bfloat16"):
    return np.zeros(shape, STORAGE[dtype])


BAD_RUNS = [
    ({"q_nope": zeros(2, 16, 576)}, ValueError, r"q_nope has shape \[2, 16, 576\], expected .*512"),
    ({"q_nope": zeros(2, 8, 512)}, ValueError, r"q_nope has shape \[2, 8, 512\]"),
    (
        {"q_nope": zeros(2, 16, 512, dtype="float16")},
        TypeError,
        "q_nope has dtype float16, expected bfloat16",
    ),
    ({"q_nope": zeros(3, 16, 512), "q_pe": zeros(3, 16, 64)}, ValueError, "q_nope has 3 tokens, expected at"),
    ({"q_pe": zeros(1, 16, 64)}, ValueError, r"q_pe has shape \[1, 16, 64\]"),
    ({"q_pe": zeros(2, 16, 64, dtype="float16")}, TypeError, "q_pe has dtype float16"),
    ({"q_pe": None}, TypeError, "q_pe is missing"),
    ({"cache": zeros(4, 64, 512)}, ValueError, r"cache has shape \[4, 64, 512\], expected .*576"),
    ({"cache": zeros(4, 64, 1, 576)}, ValueError, r"cache has shape \[4, 64, 1, 576\]"),
    ({"cache": zeros(4, 0, 576)}, ValueError, "the page size of cache is 0"),
    ({"cache": zeros(4, 64, 576, dtype=E4M3)}, TypeError, "cache has dtype float8_e4m3fn, expected bfloat16"),
    ({"cache": (zeros(4, 64, 64), zeros(4, 64, 512))}, ValueError, r"cache has shape \[4, 64, 64\]"),
    ({"cache": (zeros(4, 64, 512), zeros(3, 64, 64))}, ValueError, r"pe_cache has shape \[3, 64, 64\]"),
    ({"cache": (zeros(4, 64, 512), zeros(4, 64, 64, dtype=E4M3))}, TypeError, "pe_cache has dtype"),
    ({"cache": (zeros(4, 64, 576),)}, TypeError, r"cache is \(\w+\), expected an array or a pair"),
    ({"cache": (zeros(4, 64, 576), None)}, TypeError, r"cache is \(\w+, NoneType\)"),
    ({"page_table": None}, TypeError, "page_table is missing"),
    ({"page_table": np.int32([1, 2])}, ValueError, r"page_table has shape \[2\]"),
    ({"page_table": np.float32([[1], [2]])}, TypeError, "page_table has dtype float32"),
    ({"page_indptr": np.int32([0, 1, 2])}, ValueError, "page_table has shape .* since page_indptr is given"),
    ({"out": zeros(2, 16, 576)}, ValueError, r"out has shape \[2, 16, 576\]"),
    ({"out": zeros(2, 16, 512, dtype="float32")}, TypeError, "out has dtype float32"),
    ({"lse": zeros(16, 2, dtype="float32")}, ValueError, r"lse has shape \[16, 2\], expected .*num_heads"),
    ({"lse": zeros(2, 16)}, TypeError, "lse has dtype bfloat16"),
    *(({"kv_scale": scale}, ValueError, "kv_scale is") for scale in (-1.0, np.nan, np.inf)),
    ({"kv_scale": np.float32([1, 1])}, ValueError, r"kv_scales has shape \[2\], expected one element$"),
    ({"kv_scale": np.float16([1])}, TypeError, "kv_scales has dtype float16"),
]


def test_bad_runs(backend):
    batch = LatentBatch([20, 5])
    plan, inputs = batch.plan(backend), moved(backend, batch.inputs())
    for changes, error, message in BAD_RUNS:
        with pytest.raises(error, match=f"^mla_run: {message}"):
            plan.run(**inputs | moved(backend, changes))
    batch.verify(backend)


@on(views=True)
def test_rows_that_are_not_dense_or_overlap(backend):
    batch = LatentBatch([20, 5], page_size=16)
    plan, inputs = batch.plan(backend), moved(backend, batch.inputs())
    with pytest.raises(ValueError, match=r"mla_run: q_pe has .*stride"):
        plan.run(**inputs | {"q_pe": backend.array(zeros(2, 16, 128))[..., ::2]})
    with pytest.raises(ValueError, match=r"mla_run: cache has .*stride"):
        plan.run(**inputs | {"cache": backend.array(zeros(5, 16, 1152))[..., ::2]})
    cache = inputs["cache"][:2]
    with pytest.raises(ValueError, match="mla_run: out shares memory with cache"):
        plan.run(**inputs | {"cache": cache}, out=parts(cache)[0])


@on(gpu=True, views=True)
def test_what_only_a_gpu_refuses(backend):
    batch = LatentBatch([20, 5])
    plan, inputs = batch.plan(backend), moved(backend, batch.inputs())

    def shifted(*shape):
        return backend.array(zeros(*shape[:-1], shape[-1] + 4))[..., 4:]

    for name, changes in {
        "q_nope": {"q_nope": shifted(2, 16, 512)},
        "q_pe": {"q_pe": shifted(2, 16, 64)},
        "cache": {"cache": shifted(4, 64, 576)},
        "pe_cache": {"cache": (parts(inputs["cache"])[0], shifted(4, 64, 64))},
        "out": {"out": shifted(2, 16, 512)},
    }.items():
        with pytest.raises(
            ValueError, match=f"mla_run: {name} has rows that do not start at multiples of 16"
        ):
            plan.run(**inputs | changes)
    with pytest.raises(TypeError, match="dtype is float32, expected float16 or bfloat16 on a GPU"):
        LatentBatch([20, 5], dtype="float32").run(backend)


def test_the_size_of_a_workspace_for_tvm_ffi():
    terms = native.call_for_text("kernrt.mla_workspace_terms", "mla:num_heads=16,sm_scale=0.1")
    fixed, per_request, per_token = map(int, terms.split())
    plan = kernrt.MLA(**CONFIG).plan(np.int32([20, 5]), max_tokens=7)
    assert plan._workspace.size == fixed + 2 * per_request + 7 * per_token
