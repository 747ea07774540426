"""What a build asks pip for, on machines that are mocked by the programs on their PATH."""

import pytest

from native_programs import ROOT

pytest.importorskip("scikit_build_core")

import build_backend

CUTLASS = {"nvidia-cutlass"}
ALL = CUTLASS | {"nvidia-nvvm", *(f"nvidia-cuda-{part}" for part in ("nvcc", "crt", "runtime", "cccl"))}


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    for name in ("KERNRT_CUDA_ARCHS", "CUDACXX", "CUDA_HOME", "CMAKE_ARGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
    monkeypatch.setattr(build_backend, "_DEFAULT_TOOLKIT", tmp_path / "default")
    monkeypatch.chdir(ROOT)


def add_program(folder, name, printed, status=0):
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    (folder / "bin" / name).write_text(f"#!/bin/sh\necho '{printed}'\nexit {status}\n")
    (folder / "bin" / name).chmod(0o755)


def requested(settings=None):
    hooks = build_backend.get_requires_for_build_wheel, build_backend.get_requires_for_build_editable
    wheel, editable = ([pin for pin in hook(settings) if pin.startswith("nvidia")] for hook in hooks)
    assert wheel == editable
    return {pin[: pin.index("==")] for pin in wheel}


def test_a_machine_with_no_gpu_downloads_nothing_for_one():
    assert requested() == set()


@pytest.mark.parametrize(
    ("printed", "status", "expected"),
    [("9.0", 0, ALL), ("7.5\n12.0", 0, ALL), ("7.5", 0, set()), ("NVML library version: 580.9", 18, set())],
)
def test_the_gpus_present_decide(tmp_path, printed, status, expected):
    add_program(tmp_path / "path", "nvidia-smi", printed, status)
    assert requested() == expected


@pytest.mark.parametrize(("archs", "expected"), [("80;90", ALL), ("none", set()), ("", set())])
def test_named_architectures_come_first(monkeypatch, tmp_path, archs, expected):
    add_program(tmp_path / "path", "nvidia-smi", "7.5" if expected else "9.0")
    assert requested({"cmake.define.KERNRT_CUDA_ARCHS": archs}) == expected
    for name, value in {"CMAKE_ARGS": f"-DKERNRT_CUDA_ARCHS={archs}", "KERNRT_CUDA_ARCHS": archs}.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert requested() == expected


@pytest.mark.parametrize("place", ["home", "path", "default"])
@pytest.mark.parametrize(("release", "expected"), [("12.9", ALL), ("13.0", CUTLASS), ("14.1", CUTLASS)])
def test_a_toolkit_is_used_if_it_is_new_enough(monkeypatch, tmp_path, place, release, expected):
    monkeypatch.setenv("KERNRT_CUDA_ARCHS", "90")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    add_program(tmp_path / "home", "nvcc", "Cuda compilation tools, release 11.8, V11.8.89")
    add_program(tmp_path / place, "nvcc", f"Cuda compilation tools, release {release}, V{release}.1")
    assert requested() == expected


def test_a_named_compiler_is_never_replaced(monkeypatch):
    monkeypatch.setenv("KERNRT_CUDA_ARCHS", "90")
    assert requested({"cmake.define.CMAKE_CUDA_COMPILER": "/opt/nvcc"}) == CUTLASS
    monkeypatch.setenv("CUDACXX", "/opt/nvcc")
    assert requested() == CUTLASS
