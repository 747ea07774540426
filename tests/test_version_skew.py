"""What an import says beside a TVM-FFI or a framework that kernrt cannot work with."""

import os
import re
import subprocess
import sys

import pytest

import native_programs
from backends import on
from kernrt._library import INSTALL_FOLDER

BUILT_AGAINST = (INSTALL_FOLDER / "lib" / "tvm_ffi_version.txt").read_text().strip()


def last_line_of_failure(program, *folders):
    path = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
    finished = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert finished.returncode == 1, finished.stderr
    return finished.stderr.splitlines()[-1]


def mock_tvm_ffi(folder, version):
    """A package whose library tells its version, if it has one, and does nothing else."""
    package = folder / "tvm_ffi"
    (package / "lib").mkdir(parents=True)
    (package / "__init__.py").touch()
    stores = "".join(f"parts[{at}] = {part};" for at, part in enumerate(re.findall(r"\d+", version)))
    name = "TVMFFIGetVersion" if stores else "unrelated"
    (folder / "mock.c").write_text(f"void {name}(unsigned* parts) {{ {stores} }}")
    library = package / "lib" / "libtvm_ffi.so"
    native_programs.run(
        "cc", "-shared", "-fPIC", "-Wl,-soname,libtvm_ffi.so", folder / "mock.c", "-o", library
    )
    return library


@pytest.mark.parametrize(
    ("version", "cause"),
    [
        ("0.2.0", "pip install 'apache-tvm-ffi==0.1.*'"),
        ("1.1.3", "pip install 'apache-tvm-ffi==0.1.*'"),
        ("one before", "pip install 'apache-tvm-ffi==0.1.*'"),
        ("0.1.99", "undefined symbol: TVMFFI"),
    ],
)
def test_another_tvm_ffi_is_refused_with_both_versions(tmp_path, version, cause):
    mock_tvm_ffi(tmp_path, version)
    message = last_line_of_failure("import kernrt", tmp_path)
    assert message.startswith("ImportError: ")
    assert f"built against apache-tvm-ffi {BUILT_AGAINST}, and this process has {version}" in message
    assert cause in message


def test_so_is_a_copy_that_another_package_has_loaded(tmp_path):
    library = mock_tvm_ffi(tmp_path, "0.2.0")
    message = last_line_of_failure(f"import ctypes; ctypes.CDLL({str(library)!r}); import kernrt")
    assert f"{BUILT_AGAINST}, and this process has 0.2.0" in message


def test_a_tvm_ffi_without_its_library(tmp_path):
    mock_tvm_ffi(tmp_path, "0.1.16").unlink()
    assert re.match(
        "ImportError: kernrt cannot load .*libtvm_ffi.so", last_line_of_failure("import kernrt", tmp_path)
    )


def first_call(module, version, array):
    return f"import kernrt, {module}; {module}.__version__ = {version!r}; x = {array}; kernrt.rmsnorm(x, x)"


@on(framework="torch", gpu=False)
def test_an_old_pytorch_is_refused(backend):
    message = last_line_of_failure(first_call("torch", "2.9.1+cu130", "torch.ones(8)"))
    assert message == "ImportError: kernrt needs PyTorch 2.11 or later, and found 2.9.1+cu130"


@on(framework="jax", gpu=False)
def test_an_old_jax_is_refused(backend):
    message = last_line_of_failure(first_call("jax", "0.9.2", "jax.numpy.ones(8)"))
    assert message == "ImportError: kernrt needs JAX 0.10 or later, and found 0.9.2"
