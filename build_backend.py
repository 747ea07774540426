"""scikit-build-core, which also asks pip for CUTLASS and nvcc where a build for a GPU needs them."""

import os
import re
import shlex
import subprocess
import tomllib
from collections.abc import Iterator
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str | list[str]]

_OLDEST_NVCC = 13
_OLDEST_CAPABILITY = 8
_DEFAULT_TOOLKIT = "/usr/local/cuda"


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _gpu_requirements(config_settings or {})


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _gpu_requirements(config_settings or {})


def _gpu_requirements(settings: Settings) -> list[str]:
    defined = _cmake_variables(settings)
    if not _builds_for_a_gpu(defined.get("KERNRT_CUDA_ARCHS", os.environ.get("KERNRT_CUDA_ARCHS"))):
        return []
    project = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text("utf-8"))["project"]
    has_nvcc = defined.get("CMAKE_CUDA_COMPILER") or os.environ.get("CUDACXX") or _finds_nvcc()
    prefix = "nvidia-cutlass" if has_nvcc else "nvidia-"
    return [pin for pin in project["optional-dependencies"]["jit"] if pin.startswith(prefix)]


def _cmake_variables(settings: Settings) -> dict[str, str]:
    """Those of CMAKE_ARGS, and of pip's `-C cmake.define.NAME=value`."""
    options = shlex.split(os.environ.get("CMAKE_ARGS", ""))
    options += [re.sub(r"^(skbuild\.)?cmake\.define\.", "-D", f"{key}={settings[key]}") for key in settings]
    definitions = (re.fullmatch(r"-D(\w+)(?::\w+)?=(.*)", option) for option in options)
    return {found[1]: found[2] for found in definitions if found}


def _builds_for_a_gpu(archs: str | None) -> bool:
    """As cmake/CudaArchitectures.cmake decides. It is CMake that reports a bad name."""
    if archs is not None:
        return any(character.isdigit() for character in archs)
    capabilities = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return any(int(major) >= _OLDEST_CAPABILITY for major in re.findall(r"(\d+)\.\d", capabilities))


def _finds_nvcc() -> bool:
    for folder in _toolkit_folders():
        release = re.search(r"release (\d+)", _output_of(f"{folder}/nvcc", "--version"))
        if release and int(release[1]) >= _OLDEST_NVCC:
            return True
    return False


def _toolkit_folders() -> Iterator[str]:
    """Those of cmake/Nvcc.cmake."""
    if home := os.environ.get("CUDA_HOME"):
        yield f"{home}/bin"
    yield from filter(None, os.get_exec_path())
    yield f"{_DEFAULT_TOOLKIT}/bin"


def _output_of(*command: str) -> str:
    """Empty if the program is absent, or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
