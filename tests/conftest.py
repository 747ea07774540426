import atexit
import os
import shutil
import sys
import tempfile

# Before JAX starts: it shares the GPU with other frameworks here, and shard_map needs two devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

# Workers and fresh processes inherit it, so each op is compiled once in a run.
if not os.environ.get("KERNRT_CACHE_DIR"):
    os.environ["KERNRT_CACHE_DIR"] = tempfile.mkdtemp(prefix="kernrt-tests-")
    atexit.register(shutil.rmtree, os.environ["KERNRT_CACHE_DIR"], ignore_errors=True)

import numpy as np
import pytest

from backends import BACKENDS


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def return_gpu_memory():
    """Workers share a GPU, and the frameworks would keep what their largest test took."""
    yield
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()
    if cupy and cupy.get_default_memory_pool().total_bytes() > 2**30:
        cupy.get_default_memory_pool().free_all_blocks()


def pytest_configure(config):
    """Each worker's BLAS would spin on every core. A plugin may load it there before this file is read."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_report_header():
    return "backends: " + ", ".join(backend.name for backend in BACKENDS)
