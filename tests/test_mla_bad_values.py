"""Bad values inside MLA's arrays: the CPU and KERNRT_CHECK=1 raise, and a GPU gives NaN."""

from typing import NamedTuple

import numpy as np
import pytest

import fresh_process
from attention_batches import E4M3
from attention_paths import each_gpu_kernel
from backends import BACKENDS, on
from mla_batches import LatentBatch, moved

# The middle request is the bad one.
KV_LENS = [40, 400, 70]
KINDS = {
    "short list": {"qo_lens": [1, 2, 3], "heads": 4},
    "long list": {"qo_lens": [1, 4, 3], "heads": 40},
    "FP8 cache": {"qo_lens": [1, 2, 3], "heads": 4, "kv_dtype": E4M3},
    "batch invariant": {"qo_lens": [1, 2, 3], "heads": 4, "batch_invariant": True},
}


class Fault(NamedTuple):
    """Sets one element of one array."""

    array: str
    index: object
    value: int
    message: str
    form: str = "rows"
    page_size: int = 16
    max_kv_len: int | None = None

    def run(self, backend, kind="short list", **tuning):
        batch = LatentBatch(KV_LENS, **KINDS[kind], form=self.form, page_size=self.page_size)
        lengths, inputs = batch.lengths(), batch.inputs(unused=0, pages=self.pages)
        arrays = lengths if self.array in lengths else inputs
        if abs(self.value) >= 2**31:
            arrays[self.array] = arrays[self.array].astype(np.int64)
        arrays[self.array][self.index] = self.value
        bounds = batch.bounds(promises=True) | {"max_kv_len": self.max_kv_len}
        plan = batch.attention(**tuning).plan(**moved(backend, lengths), **bounds)
        return batch, *map(backend.float64, plan.run(**moved(backend, inputs | batch.outputs(fill=7))))

    @property
    def pages(self):
        return 768 // self.page_size


# Every query of the middle request sees the keys that are lost.
FAULTS = [
    Fault("page_table", (1, 10), 48, "page_table holds 48 as entry 10 of request 1"),
    Fault("page_table", (1, 0), 2**31 - 1, "page_table holds 2147483647", page_size=64),
    Fault("page_table", (1, 24), -1, "page_table holds -1"),
    Fault("page_table", (1, 77), 256, "page_table holds 256", page_size=3),
    Fault("page_table", (1, 5), 2**32 + 1, "page_table holds 4294967297"),
    Fault("page_table", 9, 48, "page_table holds 48", form="csr"),
    Fault("kv_lens", 1, 417, "page_table has 26 entries a row"),
    Fault("kv_lens", 1, 500, "page_indptr gives request 1", form="csr"),
    Fault("kv_lens", 1, 401, r"kv_lens\[1\] is 401", max_kv_len=400),
    Fault("kv_lens", 1, 257, r"kv_lens\[1\] is 257", max_kv_len=256),  # too few keys for a merge
    Fault("kv_lens", 1, 2**31 - 1, r"kv_lens\[1\] is 2147483647"),
    Fault("kv_lens", 1, -1, r"kv_lens\[1\] is -1"),
]
MALFORMED = [
    Fault("qo_indptr", 0, 1, r"qo_indptr\[0\] is 1"),
    Fault("qo_indptr", 1, -5, r"qo_indptr\[1\] is -5"),
    Fault("qo_indptr", 2, 0, r"qo_indptr\[2\] is 0"),
    Fault("qo_indptr", 3, 10**6, r"qo_indptr\[3\] is 1000000"),
    Fault("page_indptr", 1, -7, "page_indptr gives request 0", form="csr"),
    Fault("page_indptr", 2, 10**6, "page_indptr gives request 1", form="csr"),
]


def short_of_a_promise(backend, **tuning):
    batch = LatentBatch(KV_LENS, [1, 9, 3], heads=20)
    plan = batch.attention(**tuning).plan(**moved(backend, batch.lengths()), **batch.bounds(), max_qo_len=3)
    return batch, *batch.run(backend, plan, **batch.outputs(fill=7))


def short_of_table_rows(backend, **tuning):
    batch = LatentBatch(KV_LENS)
    changes = {"page_table": batch.inputs()["page_table"][:2]} | batch.outputs(fill=7)
    return batch, *batch.run(backend, batch.plan(backend, **tuning), **changes)


def short_of_q_rows(backend, **tuning):
    batch = LatentBatch(KV_LENS, **KINDS["long list"])
    arrays = batch.inputs() | batch.outputs()
    shortened = {name: arrays[name][:3] for name in ("q_nope", "q_pe", "out", "lse")}
    return batch, *batch.run(backend, batch.plan(backend, **tuning), **shortened)


def with_a_bad_scale(backend, scale=-1.0, **tuning):
    batch = LatentBatch(KV_LENS, kv_dtype=E4M3, kv_scale=np.float32([scale]))
    return batch.run(backend, batch.plan(backend, **tuning), **batch.outputs(fill=7))


def assert_all_raise(backend):
    for fault in FAULTS + MALFORMED:
        # JAX narrows int64 to int32 before kernrt sees it.
        if backend.framework != "jax" or abs(fault.value) < 2**31:
            with backend.raises_for_bad_values(fault.message):
                fault.run(backend)
    for run, message in [
        (short_of_a_promise, "qo_indptr gives request 1 9 queries"),
        (short_of_table_rows, "mla_run: page_table has entries for 2 requests"),
        (short_of_q_rows, "mla_run: q_nope has 3 tokens, expected at least the 8"),
        (with_a_bad_scale, "mla_run: kv_scales holds -1"),
    ]:
        with backend.raises_for_bad_values(message):
            run(backend)
    LatentBatch(KV_LENS).verify(backend)


@on(gpu=False)
def test_the_cpu_raises(backend):
    assert_all_raise(backend)


def assert_a_gpu_raises():
    assert_all_raise(next(backend for backend in BACKENDS if backend.on_gpu and backend.has_views))


@pytest.mark.skipif(not any(backend.on_gpu for backend in BACKENDS), reason="needs a GPU")
def test_a_gpu_raises_when_asked_to_check():
    fresh_process.call(assert_a_gpu_raises, KERNRT_CHECK="1")


@each_gpu_kernel
@pytest.mark.parametrize(
    ("kind", "ctas"),
    [
        pytest.param("short list", 2, marks=pytest.mark.sanitizer),
        ("short list", 0),
        ("long list", 0),
        ("long list", 1),
        ("FP8 cache", 1),
        ("batch invariant", 0),
    ],
)
def test_a_gpu_marks_the_rows_concerned(kernels, kind, ctas):
    for fault in FAULTS:
        batch, out, lse = fault.run(kernels.backend, kind, portable=kernels.portable, ctas=ctas)
        batch.check(kernels.backend, out, lse, requests=[0, 2])
        assert np.isnan(out[batch.rows_of(1)]).all(), fault
        assert np.isnan(lse[batch.rows_of(1)]).all(), fault


@each_gpu_kernel
@pytest.mark.sanitizer
def test_a_gpu_marks_requests_that_break_a_bound(kernels):
    for run, bad in [(short_of_a_promise, 1), (short_of_table_rows, 2)]:
        batch, out, lse = run(kernels.backend, portable=kernels.portable)
        batch.check(kernels.backend, out, lse, requests={0, 1, 2} - {bad})
        assert np.isnan(out[batch.rows_of(bad)]).all(), run.__name__


@each_gpu_kernel
@pytest.mark.parametrize("scale", [-1.0, np.inf, np.nan])
def test_a_gpu_marks_every_row_of_a_bad_scale(kernels, scale):
    out, _ = with_a_bad_scale(kernels.backend, scale, portable=kernels.portable)
    assert np.isnan(out).all()


@each_gpu_kernel
@pytest.mark.sanitizer
def test_a_gpu_survives_malformed_indptrs(kernels):
    for fault in MALFORMED:
        for kind in ("short list", "long list"):
            fault.run(kernels.backend, kind, portable=kernels.portable)
    short_of_q_rows(kernels.backend, portable=kernels.portable)
    kernels.verify(LatentBatch(KV_LENS))
