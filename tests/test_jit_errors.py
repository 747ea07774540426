"""What kernrt.jit says of a bad source, bad arguments or a missing compiler."""

import re
from pathlib import Path

import numpy as np
import pytest

import kernrt
import user_ops
from kernrt._jit.build import Recipe, build_ops
from user_ops import fill_source, needs_nvcc

X = np.ones((2, 3), np.float32)


@pytest.fixture
def cpu_only(monkeypatch):
    monkeypatch.setenv("KERNRT_CUDA_ARCHS", "none")


@pytest.mark.parametrize("archs", ["none", pytest.param("90", marks=needs_nvcc)])
def test_an_error_points_at_the_users_line(tmp_path, monkeypatch, archs):
    monkeypatch.setenv("KERNRT_CUDA_ARCHS", archs)
    source = tmp_path / "my op.cu"
    source.write_text('#include "helper.h"\n\nint second = unknown_in_source;\n')
    (tmp_path / "helper.h").write_text("\nint first = unknown_in_header;\n")
    with pytest.raises(kernrt.CompileError) as raised:
        kernrt.jit(source, None)
    assert re.search(rf"{re.escape(str(source))}[:(]3\b.*unknown_in_source", str(raised.value))
    assert re.search(rf"{re.escape(str(tmp_path))}/helper.h[:(]2\b.*unknown_in_header", str(raised.value))


def test_cuda_compiled_for_no_gpu_gets_a_hint(cpu_only):
    with pytest.raises(kernrt.CompileError, match=r"(?s)<source>:2:.*#ifdef __CUDACC__"):
        kernrt.jit("// A kernel\n__global__ void kernel() {}\n", None)


def test_an_undefined_function_fails_to_link(cpu_only):
    with pytest.raises(kernrt.CompileError, match=r"undefined.*nowhere"):
        kernrt.jit(fill_source("nowhere()", "float nowhere();"), None)


def test_a_header_that_the_key_would_miss_does_not_compile(cpu_only, tmp_path):
    (tmp_path / "hidden.h").write_text("")
    with pytest.raises(kernrt.CompileError, match=r"hidden\.h"):
        kernrt.jit('#define NAME "hidden.h"\n#include NAME\n', None, include_dirs=[tmp_path])


def test_a_source_with_no_op(cpu_only):
    with pytest.raises(ValueError, match="exports no op, expected KERNRT_EXPORT_OP"):
        kernrt.jit("int nothing;", None)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ('op.updated("x): pass #", x, "");', "cannot be a name"),
        ('op.updated("lambda", x, "");', "'lambda' cannot be a name"),
        ('op.updated("x", x, ""); op.input("x", x, "");', "x is declared twice"),
        ('op.output("x", x, "");', "the first argument chooses the framework"),
        ('op.input("x", x, "");', "it writes nothing"),
    ],
)
def test_a_bad_declaration(cpu_only, declared, message):
    with pytest.raises(ValueError, match=f"^fill: .*{message}"):
        kernrt.jit(fill_source(0, declared=declared), None)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        *[(flag, "expected a dash and then") for flag in ("-DA=$B", "-DA=`b`", "-DA;b", "-DA B", '-DA="b"')],
        *[(flag, "expected a dash and then") for flag in ("-O2\n", "other.cc", "@options", "")],
        ("-Iheaders", "include_dirs"),
        ("-lcublas", "CMake"),
        ("-arch=sm_90", "KERNRT_CUDA_ARCHS"),
        ("-march=native", "another machine"),
    ],
)
def test_a_bad_flag(flag, message):
    with pytest.raises(ValueError, match=f"flags holds .*{message}"):
        kernrt.jit(fill_source(0), None, flags=[flag])


def test_bad_arguments_of_jit(tmp_path):
    for arguments, error, message in [
        ({"source": "kernel.cu"}, ValueError, "a file as a pathlib.Path"),
        ({"source": b"int x;"}, TypeError, "source has type bytes"),
        ({"source": Path("absent.cu")}, FileNotFoundError, "absent.cu"),
        ({"flags": "-O2"}, TypeError, "expected a list of strings"),
        ({"include_dirs": tmp_path}, TypeError, "expected a list of folders"),
        ({"include_dirs": [tmp_path / "absent"]}, ValueError, "absent, which is no folder"),
        ({"name": None}, ValueError, "name is None, expected one of convert, cpu_only, "),
        ({"name": "other"}, ValueError, "name is 'other', expected one of convert, "),
        ({"outputs": None}, TypeError, "outputs is None, expected a function"),
        ({"outputs": lambda y: y}, TypeError, "outputs takes y, expected names from among x, dtype"),
        ({"outputs": lambda *x: x}, TypeError, r"outputs takes \*x"),
        ({"name": "cpu_only"}, TypeError, "declares no output, so outputs must be None"),
    ]:
        with pytest.raises(error, match=message):
            kernrt.jit(
                **{"source": user_ops.FEATURES, "outputs": user_ops.like_x, "name": "convert"} | arguments
            )


@pytest.mark.parametrize("archs", ["70", "sm_90", "90;$X"])
def test_bad_architectures(monkeypatch, archs):
    monkeypatch.setenv("KERNRT_CUDA_ARCHS", archs)
    with pytest.raises(ValueError, match=r"KERNRT_CUDA_ARCHS holds .* expected numbers from 80 up"):
        kernrt.jit(fill_source(0), None)


def test_a_recipe_checks_its_names():
    with pytest.raises(ValueError, match="expected a C identifier"):
        Recipe("../op", (), dict, (), ())
    with pytest.raises(ValueError, match="expected a relative path"):
        Recipe("op", (), dict, ("$unit.cc",), ())
    with pytest.raises(ValueError, match="expected a relative path"):
        build_ops(Recipe("op", (), lambda: {"a/../../outside.h": ""}, (), ()))


@pytest.mark.parametrize(
    ("described", "error", "message"),
    [
        (X, TypeError, "must return a dict with the keys out, largest"),
        ({"out": X, "other": X}, ValueError, "describes 'other'"),
        ({}, TypeError, "gives None for out"),
        (
            {"out": X.shape},
            TypeError,
            r"gives \(2, 3\) for out, expected an array to be like, or \(shape, dtype",
        ),
        ({"out": ((2, -1), "float32")}, ValueError, "gives out the size -1"),
        ({"out": ((2, 4), "float32")}, ValueError, r"out has shape \[2, 4\], expected that of x"),
    ],
)
def test_bad_outputs(described, error, message):
    with pytest.raises(error, match=f"^running_sum: .*{message}"):
        user_ops.feature("running_sum", lambda: described)(X, np.ones(2, np.float32))


def test_bad_arguments_of_the_op(backend):
    leaky_relu, x = user_ops.leaky_relu(), backend.array(X)
    with pytest.raises(TypeError, match=r"^leaky_relu: x has type list, expected an array"):
        leaky_relu([1.0])
    with pytest.raises(TypeError, match=r"^leaky_relu: slope has type str, expected a number"):
        leaky_relu(x, "steep")
    with pytest.raises(TypeError, match=r"^leaky_relu\(\) got an unexpected keyword argument 'alpha'"):
        leaky_relu(x, alpha=1)
    with pytest.raises(TypeError, match=r"^leaky_relu\(\) missing 1 required positional argument: 'x'"):
        leaky_relu()


def test_without_a_compiler_the_error_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNRT_CUDA_ARCHS", "90")
    monkeypatch.setenv("CUDACXX", str(tmp_path / "nvcc"))
    with pytest.raises(
        kernrt.CompileError, match=r"fill for sm_90 is not in the cache .*CUDACXX.*kernrt\[jit\]"
    ):
        kernrt.jit(fill_source(404), None)
    monkeypatch.setenv("KERNRT_CUDA_ARCHS", "none")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(kernrt.CompileError, match=r"no C\+\+ compiler on the PATH"):
        kernrt.jit(fill_source(404), None)
