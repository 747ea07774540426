"""The library as a TVM-FFI module, with none of kernrt's Python in between."""

import numpy as np
import pytest

from attention_batches import Batch, moved
from backends import on
from kernrt._library import INSTALL_FOLDER


@pytest.fixture(scope="module")
def module():
    import tvm_ffi

    return tvm_ffi.load_module(str(INSTALL_FOLDER / "lib" / "libkernrt.so"))


def test_options_that_are_left_out_take_their_defaults(module):
    x, weight, out = np.full((2, 8), 2, np.float16), np.ones(8, np.float16), np.zeros((2, 8), np.float16)
    module.rmsnorm(x, weight, out)
    assert (out == 1).all()
    module.rmsnorm(x, weight, out, None, 2.0)
    assert (out == 3).all()


def test_errors_keep_their_kind(module):
    x = np.ones(8, np.float32)
    for args, error, message in [
        ((x, np.ones(7, np.float32), x), ValueError, "weight has shape"),
        ((x, x), TypeError, "out is missing"),
        ((x, 1, x), TypeError, "weight has the wrong type"),
        ((x, x, x, "small"), TypeError, "eps has the wrong type"),
        ((x, x, x, *[0.0] * 9), TypeError, "got 12 arguments"),
    ]:
        with pytest.raises(error, match=f"rmsnorm: {message}"):
            module.rmsnorm(*args)


@on(framework="torch")
def test_planning_and_running(backend, module):
    batch = Batch([40, 9, 700], [1, 9, 20])
    config = "num_qo_heads=8,num_kv_heads=2,head_dim=128,dtype=bfloat16,causal=1"
    identity = config, 3, 30, -1, -1
    fixed, per_request, per_token = map(int, module.attention_workspace_terms(config).split())
    plan = backend.array(np.zeros(fixed + 3 * per_request + 30 * per_token, np.uint8))
    module.plan_update(*moved(backend, batch.lengths()).values(), plan, *identity)

    outputs = moved(backend, batch.outputs()).values()
    tensors = *moved(backend, batch.inputs()).values(), None, *outputs
    scratch = backend.array(np.zeros(module.plan_run_scratch_size(*tensors, None, plan, *identity), np.uint8))
    module.plan_run(*tensors, scratch, plan, *identity)
    batch.check(backend, *map(backend.float64, outputs))
