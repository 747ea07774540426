"""Finds the compilers and CUTLASS."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from kernrt._jit.digests import digest_of, digest_of_file
from kernrt._jit.errors import CompileError

# These change which headers a compiler finds.
_SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")


class NoCompilerError(Exception):
    """Its message says what is missing, and how to get it."""


@dataclass(frozen=True)
class Toolchain:
    cxx: Path
    nvcc: Path | None
    cutlass: Path | None  # the folder of headers
    # Of versions and not of paths, so that they are the same on another machine.
    compilers_digest: str
    cutlass_digest: str | None


def find_toolchain(with_cuda: bool) -> Toolchain:
    nvcc = _find_nvcc() if with_cuda else None
    cxx = _find_cxx()
    versions = [_version_of(compiler) for compiler in (cxx, nvcc) if compiler]
    compilers_digest = digest_of(*versions, *(os.environ.get(name, "") for name in _SEARCH_VARIABLES))
    cutlass = _in_package("cutlass_library", "source/include/cutlass/version.h")
    if cutlass is None:
        return Toolchain(cxx, nvcc, None, compilers_digest, None)
    return Toolchain(cxx, nvcc, cutlass.parent.parent, compilers_digest, digest_of_file(cutlass))


def _find_cxx() -> Path:
    if found := _named_by("CXX") or shutil.which("c++") or shutil.which("g++"):
        return Path(found).absolute()
    raise NoCompilerError(
        "there is no C++ compiler on the PATH. Install GCC 12 or later, or name one in CXX; "
        "for a GPU, `pip install 'kernrt[jit]'` brings nvcc too"
    )


def _find_nvcc() -> Path:
    home = os.environ.get("CUDA_HOME")
    found = (
        _named_by("CUDACXX")
        or _in_package("nvidia", "cu13/bin/nvcc")
        or (home and shutil.which("nvcc", path=os.path.join(home, "bin")))
        or shutil.which("nvcc")
        or shutil.which("nvcc", path="/usr/local/cuda/bin")
    )
    if found:
        return Path(found).resolve()  # nvcc looks for its parts beside the path that it was started by
    raise NoCompilerError(
        "there is no nvcc. `pip install 'kernrt[jit]'` brings it, CUDACXX names one, "
        "and KERNRT_CUDA_ARCHS=none compiles for the CPU alone"
    )


def _named_by(variable: str) -> str | None:
    name = os.environ.get(variable)
    if not name:
        return None
    if found := shutil.which(name):
        return found
    raise NoCompilerError(
        f"{variable} is {name!r}, which is no program. Name a compiler, with no arguments, or unset it; "
        "`pip install 'kernrt[jit]'` brings nvcc"
    )


def _in_package(package: str, relative: str) -> Path | None:
    spec = find_spec(package)
    folders = (spec and spec.submodule_search_locations) or ()
    return next((path for folder in folders if (path := Path(folder, relative).absolute()).is_file()), None)


@cache
def _version_of(compiler: Path) -> str:
    try:
        finished = subprocess.run(
            [compiler, "--version"],
            env=os.environ | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise CompileError(f"{compiler} cannot be run: {error.strerror}") from None
    if finished.returncode != 0:
        raise CompileError(f"`{compiler} --version` failed:\n{finished.stdout}{finished.stderr}")
    return finished.stdout
