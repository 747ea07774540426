"""The installed package: what it imports, links and exports, and that its interfaces agree."""

import inspect
import re
import runpy
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

import fresh_process
import kernrt
from backends import BACKENDS
from kernrt._declarations import DECLARATIONS
from kernrt._library import INSTALL_FOLDER
from native_programs import ROOT

LIBRARY = INSTALL_FOLDER / "lib" / "libkernrt.so"


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_importing_kernrt_imports_no_framework():
    imported = fresh_process.python("-c", "import sys, kernrt; print(*sys.modules)").split()
    assert not {"torch", "jax", "cupy", "numpy", "tvm_ffi"} & set(imported)


def test_the_report():
    report = dict(re.split(r"\s{2,}", line) for line in fresh_process.python("-m", "kernrt").splitlines())
    assert report["kernrt"] == kernrt.__version__
    assert report["built for"].startswith("cpu")
    assert f"numpy {np.__version__}" in report["frameworks"]
    for backend in BACKENDS:
        assert backend.framework in report["frameworks"]
        assert ("cuda:0" if backend.on_gpu else "cpu") in report["devices"]


def test_the_library_links_no_framework_no_python_and_no_driver():
    needed = set(re.findall(r"\(NEEDED\).*\[(.+?)\.so", output_of("readelf", "--dynamic", LIBRARY)))
    system = {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"}
    assert {name for name in needed - system if not name.startswith("ld-linux")} == {"libtvm_ffi"}


def test_the_library_exports_its_header_and_nothing_foreign():
    exported = set(output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", LIBRARY).split())
    header = (INSTALL_FOLDER / "include" / "kernrt" / "kernrt.h").read_text()
    declared = set(re.findall(r"^(?!static)\w[\w *]* (kernrt_\w+)\(", header, re.MULTILINE))
    own = {name for name in exported if not name.startswith("__tvm_ffi_")}
    for_user_libraries = {"kernrt_set_last_error", "kernrt_parallel_for"}
    assert own == declared | for_user_libraries | {"kernrt_xla_cpu", "kernrt_xla_cuda"}


def test_the_header_is_what_the_declarations_give():
    generator = runpy.run_path(str(ROOT / "ffi" / "generate_header.py"))
    assert generator["HEADER"].read_text() == generator["updated_header"](), "run ffi/generate_header.py"


# The function that reaches an op, and the further arguments that it needs, where its name does not say.
CALLERS = {
    "merge_states": ("merge_states", {"out_b": np.ones((2, 2)), "lse_b": np.ones(2)}),
    "top_k": ("top_k", {"k": 1}),
    "moe_sort": ("moe_sort", {"num_experts": 1}),
    "moe_permute": ("moe_permute", {"top_k": 1}),
    "moe_route": ("moe_route", {"top_k": 1}),
    "merge_stacked_states": ("merge_states", {"axis": 0}),
    "rope_and_append_qkv": ("rope_and_append", {"k": None, "v": None}),
    "quantize": ("quantize", {"dtype": "int8"}),
    "quantize_per_tensor": ("quantize", {"dtype": "int8", "per_tensor": True}),
    "rmsnorm_and_quantize": ("rmsnorm_and_quantize", {"dtype": "int8"}),
    "add_rmsnorm_and_quantize": ("add_rmsnorm_and_quantize", {"dtype": "int8"}),
    "gate_and_quantize": ("gate_and_quantize", {"dtype": "int8"}),
    "gated_linear_and_quantize": ("gated_linear_and_quantize", {"dtype": "int8"}),
}


@pytest.mark.parametrize("name", [name for name, declared in DECLARATIONS.items() if declared.form == "op"])
def test_python_defaults_are_the_declared_ones(name, monkeypatch):
    passed = {}

    def record(op, args):
        passed.update(zip(op.passed, args, strict=True))
        return [None] * len(op.written_positions)

    monkeypatch.setattr("kernrt._op.adapter_for", lambda *_: SimpleNamespace(call=record))
    caller, required = CALLERS.get(name, (name, {}))
    function = getattr(kernrt, caller)
    parameters = inspect.signature(function).parameters.values()
    required = {each.name: np.ones((2, 2)) for each in parameters if each.default is each.empty} | required
    function(**required)
    assert tuple(passed) == DECLARATIONS[name].passed
    for argument, value in passed.items():
        if not argument.is_array and argument.name not in required:
            assert value == argument.default, argument.name


def test_the_defaults_of_attention_are_the_declared_ones():
    required = {"num_qo_heads": 1, "num_kv_heads": 1, "head_dim": 64, "dtype": "float16"}
    passed = dict(entry.split("=") for entry in kernrt.Attention(**required)._config.split(","))
    for argument in DECLARATIONS["attention_config"].arguments:
        if argument.in_c_struct and argument.name not in required:
            read = str if argument.kind == "text" else float
            assert read(passed.get(argument.name, argument.default)) == argument.default, argument.name
