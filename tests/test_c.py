"""C and C++ programs, built with the flags that `python -m kernrt` prints, on every device present."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

import fresh_process
import native_programs
from kernrt._library import native

on_each_device = pytest.mark.parametrize(
    "device", ["CPU", *["GPU"] * bool(native.call_for_text("kernrt.gpus"))]
)


def cuda_flags():
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    libraries = [f"-L{cuda / 'lib64'}", f"-L{cuda / 'lib'}", "-lcudart_static", "-ldl", "-lrt"]
    return ["-DWITH_CUDA", f"-isystem{cuda / 'include'}", *libraries]


def build(source, folder, device="CPU"):
    is_c = source.endswith(".c")
    compiler = (
        [os.environ.get("CC", "cc"), "-std=c11"] if is_c else [os.environ.get("CXX", "c++"), "-std=c++17"]
    )
    flags = shlex.split(fresh_process.python("-m", "kernrt", "--cflags", "--libs"))
    flags += ["-lm", "-pthread", *(cuda_flags() if device == "GPU" else [])]
    command = [
        *compiler,
        "-Wall",
        "-Wextra",
        "-Wpedantic",
        "-Werror",
        "-I.",
        source,
        *flags,
        "-o",
        folder / "program",
    ]
    compiled = subprocess.run(command, cwd=native_programs.ROOT, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
    return folder / "program"


@on_each_device
def test_the_example(tmp_path, device):
    program = build("examples/embed.c", tmp_path, device)
    assert f"paged attention on the {device} is right" in native_programs.run(program)
    assert "libpython" not in native_programs.run("ldd", program)


def test_errors_in_plain_c(tmp_path):
    native_programs.run(build("tests/native/c_errors.c", tmp_path))


@on_each_device
def test_hand_built_tensors_through_the_cpp_header(tmp_path, device):
    native_programs.run(build("tests/native/cpp_interface.cc", tmp_path, device), KERNRT_CHECK="0")


@on_each_device
def test_matrix_products_in_plain_c(tmp_path, device):
    native_programs.run(build("tests/native/c_products.c", tmp_path, device))
