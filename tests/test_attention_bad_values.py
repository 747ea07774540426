"""Bad values inside attention's arrays: the CPU and KERNRT_CHECK=1 raise, and a GPU gives NaN."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest

import fresh_process
from attention_batches import E4M3, Batch, moved
from attention_paths import each_gpu_kernel
from backends import BACKENDS, on

KV_LENS = [40, 1200, 70]
# The middle request is the bad one: on the short list, on the long list and split, or in a cluster.
QO_LENS = {"short": [1, 2, 9], "long": [1, 40, 9], "cluster": [1, 2, 3]}


@dataclass
class Fault:
    """Sets one element of one array. `first_key` is the first key of the middle request that is lost."""

    array: str
    index: object
    value: int
    message: str
    first_key: int = 0
    form: str = "rows"
    bounds: dict = field(default_factory=dict)

    def run(self, backend, qo_lens, make=Batch, **tuning):
        batch = make(KV_LENS, qo_lens, heads=(4, 1), head_dim=64, form=self.form)
        lengths, inputs = batch.lengths(), batch.inputs(unused=0, pages=100)
        arrays = lengths if self.array in lengths else inputs
        if abs(self.value) >= 2**31:
            arrays[self.array] = arrays[self.array].astype(np.int64)
        arrays[self.array][self.index] = self.value
        bounds = batch.bounds() | self.bounds | {"max_qo_len": max(qo_lens)}
        plan = batch.attention(cluster=4, **tuning).plan(**moved(backend, lengths), **bounds)
        results = plan.run(**moved(backend, inputs | batch.outputs(fill=7)))
        return batch, *map(backend.float64, results)


FAULTS = {
    "page beyond the cache": Fault("page_table", (1, 30), 100, "page_table holds 100", 480),
    "page far beyond the cache": Fault("page_table", (1, 0), 2**31 - 1, "page_table holds 2147483647"),
    "negative last page": Fault("page_table", (1, 74), -1, "page_table holds -1", 1184),
    "page beyond 32 bits": Fault("page_table", (1, 5), 2**32 + 1, "page_table holds 4294967297", 80),
    "page of a CSR table": Fault("page_table", 6, 100, "page_table holds 100", form="csr", first_key=48),
    "length beyond the table": Fault("kv_lens", 1, 1217, "page_table has 76 entries a row"),
    "length beyond the CSR entries": Fault("kv_lens", 1, 1300, "page_indptr gives request 1", form="csr"),
    "length beyond the promise": Fault(
        "kv_lens", 1, 1201, r"kv_lens\[1\] is 1201", bounds={"max_kv_len": 1200}
    ),
    "greatest length": Fault("kv_lens", 1, 2**31 - 1, r"kv_lens\[1\] is 2147483647"),
    "negative length": Fault("kv_lens", 1, -1, r"kv_lens\[1\] is -1"),
    "length beyond 32 bits": Fault("kv_lens", 1, 2**32 + 1200, r"kv_lens\[1\] is 4294968496"),
}

MALFORMED = {
    "qo_indptr starts late": Fault("qo_indptr", 0, 1, r"qo_indptr\[0\] is 1"),
    "qo_indptr is negative": Fault("qo_indptr", 1, -5, r"qo_indptr\[1\] is -5"),
    "qo_indptr falls": Fault("qo_indptr", 2, 0, r"qo_indptr\[2\] is 0"),
    "qo_indptr passes max_tokens": Fault("qo_indptr", 3, 10**6, r"qo_indptr\[3\] is 1000000"),
    "page_indptr is negative": Fault("page_indptr", 1, -7, "page_indptr gives request 0", form="csr"),
    "page_indptr passes the table": Fault("page_indptr", 2, 10**6, "page_indptr gives request 1", form="csr"),
    "packed keys run out": Fault("kv_lens", 1, 5000, "k has 1313 keys", form="packed"),
}


def each_fault(backend, faults):
    # JAX narrows int64 to int32 before kernrt sees it.
    return [fault for fault in faults.values() if backend.framework != "jax" or abs(fault.value) < 2**31]


def short_of_a_promise(backend):
    batch = Batch(KV_LENS, QO_LENS["long"])
    plan = batch.attention().plan(**moved(backend, batch.lengths()), **batch.bounds(), max_qo_len=9)
    return batch, *batch.run(backend, plan, **batch.outputs(fill=7))


def short_of_table_rows(backend):
    batch = Batch(KV_LENS, QO_LENS["short"])
    return batch, *batch.run(backend, page_table=batch.inputs()["page_table"][:2], **batch.outputs(fill=7))


def short_of_q_rows(backend):
    batch = Batch(KV_LENS, QO_LENS["long"])
    shortened = {name: array[:20] for name, array in ({"q": batch.q} | batch.outputs()).items()}
    return batch, *batch.run(backend, **shortened)


def assert_all_raise(backend):
    for fault in each_fault(backend, FAULTS | MALFORMED):
        with backend.raises_for_bad_values(fault.message):
            fault.run(backend, QO_LENS["short"])
    for run, message in [
        (short_of_a_promise, "qo_indptr gives request 1 40 queries"),
        (short_of_table_rows, "page_table has entries for 2 requests"),
        (short_of_q_rows, "q has 20 tokens"),
    ]:
        with backend.raises_for_bad_values(message):
            run(backend)
    Batch(KV_LENS, QO_LENS["short"]).verify(backend)


@on(gpu=False)
def test_the_cpu_raises(backend):
    assert_all_raise(backend)


def assert_gpus_raise():
    for backend in BACKENDS:
        if backend.on_gpu:
            assert_all_raise(backend)


@pytest.mark.skipif(not any(backend.on_gpu for backend in BACKENDS), reason="needs a GPU")
def test_a_gpu_raises_when_asked_to_check():
    # Nothing is checked during a capture, so XLA must make no graphs.
    fresh_process.call(assert_gpus_raise, KERNRT_CHECK="1", XLA_FLAGS="--xla_gpu_enable_command_buffer=")


@on(gpu=True)
@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", QO_LENS)
def test_a_gpu_marks_the_rows_concerned(backend, kind):
    for fault in each_fault(backend, FAULTS):
        batch, out, lse = fault.run(backend, QO_LENS[kind])
        batch.check(backend, out, lse, requests=[0, 2])
        seeing = slice(-(KV_LENS[1] - fault.first_key), None)
        assert np.isnan(out[batch.rows_of(1)][seeing]).all(), fault
        assert np.isnan(lse[batch.rows_of(1)][seeing]).all(), fault


# Each could hide a NaN: by clamping a score, by outweighing it, or by a conversion.
OPTIONS = {
    "window and sinks": lambda *lengths, **sizes: Batch(*lengths, window_left=800, **sizes).with_sinks(),
    "soft cap and alibi": partial(Batch, soft_cap=3.0, alibi=True),
    "rope": partial(Batch, rope_theta=1e4),
    "FP8 cache": partial(Batch, kv_dtype=E4M3),
    "all FP8": partial(Batch, dtype=E4M3),
    "batch invariant": partial(Batch, batch_invariant=True),
    "mask": lambda *lengths, **sizes: Batch(*lengths, **sizes).with_mask(16, density=1),
    "blocks": lambda *lengths, **sizes: Batch(*lengths, **sizes).with_blocks((16, 48), density=1),
}
FAULTS_UNDER_OPTIONS = ["page beyond the cache", "negative last page", "length beyond the table"]


@on(gpu=False)
@pytest.mark.parametrize("option", OPTIONS)
def test_the_cpu_raises_under_each_option(backend, option):
    for fault in map(FAULTS.get, FAULTS_UNDER_OPTIONS):
        with backend.raises_for_bad_values(fault.message):
            fault.run(backend, QO_LENS["short"], OPTIONS[option])


@each_gpu_kernel
@pytest.mark.parametrize("kind", QO_LENS)
@pytest.mark.parametrize("option", OPTIONS)
def test_a_gpu_marks_the_rows_under_each_option(kernels, kind, option):
    for fault in map(FAULTS.get, [*FAULTS_UNDER_OPTIONS, "negative length"]):
        batch, out, lse = fault.run(
            kernels.backend, QO_LENS[kind], OPTIONS[option], portable=kernels.portable
        )
        batch.check(kernels.backend, out, lse, requests=[0, 2], portable=kernels.portable)
        seeing = slice(-(KV_LENS[1] - fault.first_key), None)
        assert np.isnan(out[batch.rows_of(1)][seeing]).all(), fault
        assert np.isnan(lse[batch.rows_of(1)][seeing]).all(), fault


@on(gpu=True)
@pytest.mark.sanitizer
def test_a_gpu_marks_requests_that_break_a_bound(backend):
    for run, bad in [(short_of_a_promise, 1), (short_of_table_rows, 2)]:
        batch, out, lse = run(backend)
        batch.check(backend, out, lse, requests={0, 1, 2} - {bad})
        assert np.isnan(out[batch.rows_of(bad)]).all(), run.__name__


@on(gpu=True)
@pytest.mark.sanitizer
def test_a_gpu_survives_malformed_indptrs(backend):
    for fault in MALFORMED.values():
        for qo_lens in QO_LENS.values():
            fault.run(backend, qo_lens)
    short_of_q_rows(backend)
    Batch(KV_LENS, QO_LENS["long"]).verify(backend)
