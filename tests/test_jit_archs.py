"""Which GPUs an op is compiled for."""

import os
import re

import pytest

import fresh_process
import native_programs
from kernrt._jit.build import target_archs
from kernrt._library import native


@pytest.mark.parametrize(
    ("setting", "archs"), [("90;80", (80, 90)), ("8.6, 90a 90", (86, 90)), ("none", ()), ("", ())]
)
def test_those_that_are_named(monkeypatch, setting, archs):
    monkeypatch.setenv("KERNRT_CUDA_ARCHS", setting)
    assert target_archs() == archs


def test_those_that_are_present(monkeypatch, tmp_path):
    for name in ("KERNRT_CUDA_ARCHS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    mock = native_programs.build("mock_driver", tmp_path, flags=["-shared", "-fPIC"])
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (tmp_path / name).symlink_to(mock)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)

    def found(**environment):
        program = "from kernrt._jit.build import target_archs; print(target_archs())"
        return fresh_process.python("-c", program, **environment)

    assert found() == "(86, 90)\n"
    assert found(MOCK_NVML_FAILS="1") == "started the driver\n(86, 90)\n"
    assert found(CUDA_VISIBLE_DEVICES="") == "()\n"


@pytest.mark.skipif(not native.call_for_text("kernrt.gpus"), reason="there is no GPU")
def test_the_real_gpus_are_found(monkeypatch):
    monkeypatch.delenv("KERNRT_CUDA_ARCHS", raising=False)
    archs = re.findall(r"sm_(\d+)", native.call_for_text("kernrt.gpus"))
    assert set(target_archs()) >= set(map(int, archs))
