"""One wheel with the ends of its range of TVM-FFI, and beside other packages that are built on TVM-FFI."""

import sys

import pytest

from commands import pip, run

# Both accept this TVM-FFI. Of their other requirements, these are what an import needs beyond `.venv`.
PEERS = [
    *("flashinfer-python==0.7.8", "tilelang==0.1.16", "apache-tvm-ffi==0.1.12"),
    *("cloudpickle", "psutil", "z3-solver<4.15.5", "einops", "tabulate", "nvidia-ml-py", "portalocker"),
    *("requests", "urllib3", "charset_normalizer", "certifi"),
]

CALLS = """
import numpy as np, tvm_ffi
x = np.full(8, 2, np.float32)
out = np.zeros_like(x)
tvm_ffi.get_global_func("kernrt.rmsnorm")(x, x, out, 0.0)
assert out.tolist() == kernrt.rmsnorm(x, x, eps=0.0).tolist() == [2] * 8
copies = {line.split(maxsplit=5)[-1] for line in open("/proc/self/maps") if "libtvm_ffi.so" in line}
print(tvm_ffi.__version__, len(copies))
"""


@pytest.mark.parametrize("requirement", ["==0.1.0", "<0.2"])
def test_the_oldest_and_newest_tvm_ffi(python, source, tmp_path, requirement):
    pip(python, "install", "--no-deps", "--target", tmp_path, f"apache-tvm-ffi{requirement}")
    (metadata,) = tmp_path.glob("*.dist-info")
    version, copies = run(python, "-c", f"import kernrt{CALLS}", PYTHONPATH=tmp_path).split()
    assert (metadata.name, copies) == (f"apache_tvm_ffi-{version}.dist-info", "1")
    tests = "tests/test_tvm_ffi.py", "tests/test_norm.py", "tests/test_c.py"
    run(python, "-m", "pytest", "-q", *tests, cwd=source, PYTHONPATH=tmp_path)


@pytest.fixture(scope="module")
def peers(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    pip(sys.executable, "install", "--no-deps", "--target", folder, wheel, *PEERS)
    return folder


@pytest.mark.parametrize("order", ["kernrt, flashinfer, tilelang", "tilelang, flashinfer, kernrt"])
def test_beside_flashinfer_and_tilelang(peers, tmp_path, order):
    printed = run(sys.executable, "-c", f"import {order}{CALLS}", PYTHONPATH=peers, HOME=tmp_path)
    assert printed.splitlines()[-1] == "0.1.12 1"
