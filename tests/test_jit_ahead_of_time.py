"""The examples built by CMake, and called with no compiler, from Python and from C."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fresh_process
import kernrt
import native_programs
import user_ops
from backends import normal
from kernrt._library import INSTALL_FOLDER
from user_ops import fill_source, needs_nvcc


def cmake(*arguments):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    native_programs.run(shutil.which("cmake", path=path), *arguments, PATH=path, timeout=900)


def build(project, folder, *options, targets=("all",)):
    package = fresh_process.python("-m", "kernrt", "--cmake-dir").strip()
    options = (f"-Dkernrt_DIR={package}", f"-DPython_EXECUTABLE={sys.executable}", *options)
    cmake("-S", project, "-B", folder, "-G", "Ninja", *options)
    cmake("--build", folder, "--target", *targets)
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """For the GPUs present."""
    return build(user_ops.EXAMPLES, tmp_path_factory.mktemp("built ops"))


def test_load_op_needs_no_compiler_and_no_cache(backend, built, rng, monkeypatch, tmp_path):
    for name, value in {"PATH": "", "CXX": "", "KERNRT_CACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    linear_gelu = kernrt.load_op(built / "liblinear_gelu.so", user_ops.product_outputs)
    leaky_relu = kernrt.load_op(str(built / "libleaky_relu.so"), user_ops.like_x, name="leaky_relu")
    monkeypatch.undo()
    assert not list(tmp_path.iterdir())

    inputs = [normal(rng, shape, "float16") for shape in ((33, 64), (40, 64), (40,))]
    user_ops.check_linear_gelu(backend, linear_gelu(*map(backend.array, inputs)), *inputs)
    user_ops.check_leaky_relu(backend, leaky_relu(backend.array(inputs[0])), inputs[0])


def test_a_c_program_calls_the_op_and_reads_its_error(built):
    printed = native_programs.run(built / "call_from_c", PATH="")
    assert printed.splitlines() == ["refused: leaky_relu: out is missing, expected an array", "-1 -0.5 3"]
    assert "libpython" not in native_programs.run("ldd", built / "call_from_c")


def test_tvm_ffi_loads_the_library(built):
    import tvm_ffi

    x, out = np.float32([-2, 3]), np.zeros(2, np.float32)
    tvm_ffi.load_module(str(built / "libleaky_relu.so")).leaky_relu(x, out, 0.5)
    assert out.tolist() == [-1, 3]


def test_a_library_needs_only_the_stable_functions_of_kernrt(built):
    symbols = native_programs.run("nm", "--dynamic", "--undefined-only", built / "libleaky_relu.so").split()
    stable = {"kernrt_last_error", "kernrt_set_last_error", "kernrt_parallel_for"}
    assert {symbol for symbol in symbols if "kernrt" in symbol} == stable


@needs_nvcc
def test_the_examples_compile_for_ampere_and_hopper(tmp_path, rng):
    build(user_ops.EXAMPLES, tmp_path, "-DKERNRT_CUDA_ARCHS=80;90")
    for name in ("leaky_relu", "linear_gelu"):
        content = (tmp_path / f"lib{name}.so").read_bytes()
        assert b"-arch sm_80 " in content and b"-arch sm_90a " in content
    assert native_programs.run(tmp_path / "call_from_c").endswith("-1 -0.5 3\n")


def test_a_library_built_again_is_loaded_again(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.26)\nproject(fill CXX)\n"
        "find_package(kernrt 0.1 REQUIRED)\nkernrt_add_op(fill fill.cc)\n"
    )
    versions = []
    for value in (1, 2):
        (tmp_path / "fill.cc").write_text(fill_source(value))
        versions.append(kernrt.load_op(build(tmp_path, tmp_path / "build") / "libfill.so", None))
    assert [fill(np.zeros(1, np.float32)).item() for fill in versions] == [1, 2]


def test_files_that_are_no_library_of_ops(built, tmp_path):
    (tmp_path / "cut.so").write_bytes((built / "libleaky_relu.so").read_bytes()[:5000])
    for path, error, message in [
        (tmp_path / "absent.so", FileNotFoundError, "absent.so"),
        (tmp_path / "cut.so", ValueError, "cut.so is truncated"),
        (user_ops.FEATURES, ValueError, "is no shared library"),
        (INSTALL_FOLDER / "lib" / "libkernrt.so", ValueError, "exports no op"),
    ]:
        with pytest.raises(error, match=message):
            kernrt.load_op(path, None)


def test_no_header_is_written_for_the_name_of_a_built_in_op():
    user_ops.feature("rmsnorm")
    library = next(Path(os.environ["KERNRT_CACHE_DIR"]).glob("running_sum-*/*.so"))
    command = [sys.executable, "-m", "kernrt", "--header", library]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode != 0
    assert "rmsnorm is also the name of a built-in op" in finished.stderr
