"""What is particular to NumPy's arrays, CuPy's where they are alike, and the CPU's threads."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import fresh_process
import kernrt
from attention_batches import Batch, moved
from backends import BACKENDS, Backend

NUMPY = Backend()
numpy_and_cupy = pytest.mark.parametrize(
    "backend", [each for each in BACKENDS if each.framework in ("numpy", "cupy")], ids=lambda each: each.name
)


@numpy_and_cupy
def test_fp8_is_recognised_by_name(backend):
    ones = backend.array(np.ones(128, ml_dtypes.float8_e4m3fn))
    with pytest.raises(TypeError, match="rmsnorm: x has dtype float8_e4m3fn"):
        kernrt.rmsnorm(ones, ones)


@numpy_and_cupy
def test_negative_strides(backend):
    batch = Batch([40, 9, 70], [1, 9, 20])

    def reversed_views(arrays):
        return {name: backend.array(values[::-1])[::-1] for name, values in arrays.items()}

    plan = batch.attention().plan(**reversed_views(batch.lengths()), **batch.bounds())
    results = plan.run(**reversed_views(batch.inputs() | batch.outputs()))
    batch.check(backend, *(backend.float64(result[::-1])[::-1] for result in results))


def test_read_only_arrays_are_inputs_only():
    batch = Batch([5, 20])
    arrays = batch.inputs() | batch.outputs()
    for array in (batch.kv_lens, *arrays.values()):
        array.flags.writeable = False
    plan = batch.attention().plan(batch.kv_lens)
    with pytest.raises(ValueError, match="plan_run: out is read-only"):
        plan.run(**arrays)
    batch.check(NUMPY, NUMPY.float64(plan.run(**arrays | {"out": None, "lse": None})))


def test_arrays_that_are_not_plain_numbers_are_refused():
    x, weight = np.ones((2, 8), np.float32), np.ones(8, np.float32)
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    field = np.zeros(x.shape, "f4,u1")["f0"]
    swapped = x.astype(x.dtype.newbyteorder())
    for odd in (
        swapped,
        x.astype(object),
        x.astype(str),
        x.astype("M8[s]"),
        unaligned,
        field,
        x[(None,) * 20],
    ):
        with pytest.raises((TypeError, ValueError), match=r"^rmsnorm: x "):
            kernrt.rmsnorm(odd, weight)


def test_frameworks_do_not_mix():
    ones = np.ones(8, np.float32)
    for first, second in itertools.permutations(BACKENDS, 2):
        if first.framework != second.framework:
            with pytest.raises(TypeError, match=r"^rmsnorm: out has type .*, expected a .* like x"):
                kernrt.rmsnorm(first.array(ones), first.array(ones), out=second.array(ones))


def test_many_threads_at_once(backend):
    batches = [Batch([300, 40 + seed], [1, 9], seed=seed) for seed in range(4)]
    prepared = [(batch.plan(backend), moved(backend, batch.inputs())) for batch in batches]

    def run(plan, inputs):
        return backend.float64(plan.run(**inputs))

    expected = list(itertools.starmap(run, prepared))
    with ThreadPoolExecutor(4) as pool:
        for at, out in enumerate(pool.map(lambda at: run(*prepared[at % 4]), range(40))):
            np.testing.assert_array_equal(out, expected[at % 4])


FORK_WHILE_BUSY = """
import os, signal, threading
import numpy as np
import kernrt

q = np.random.default_rng(0).standard_normal((200, 4, 64), dtype=np.float32)
expected, done = kernrt.attention(q, q, q), threading.Event()

def keep_busy():
    while not done.is_set():
        kernrt.attention(q, q, q)

threading.Thread(target=keep_busy).start()
try:
    for _ in range(10):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int((kernrt.attention(q, q, q) != expected).any()))
        assert os.waitpid(child, 0)[1] == 0
finally:
    done.set()
print(hash(tuple(expected.ravel().tolist())))
"""


def test_a_forked_child_works_and_the_thread_count_changes_no_bit():
    hashes = [fresh_process.python("-c", FORK_WHILE_BUSY, KERNRT_NUM_THREADS=count) for count in ("1", "3")]
    assert hashes[0] == hashes[1]
