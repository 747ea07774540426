"""Runs commands as a user would: with nothing of the checkout, or of its environment, on any path."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).absolute().parents[2]
CACHED = f"-DCMAKE_PROJECT_kernrt_INCLUDE={ROOT / '.ci' / 'cached.cmake'}"
# CXX, since pip would otherwise call it g++, which ccache takes for another compiler.
CACHED_WHEEL = {"CMAKE_ARGS": CACHED, "SKBUILD_BUILD_DIR": "build/wheel", "CXX": os.environ.get("CXX", "c++")}
SYSTEM_PATH = "/usr/bin:/bin"

_INHERITED = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "CUDA"))}
_INHERITED |= {"KERNRT_CUDA_ARCHS": "none", "PIP_NO_COMPILE": "0"}  # pip reads 0 as "do not compile"


def run(*command, cwd="/", **environment):
    """Return what the command prints. It must exit with 0."""
    environment = _INHERITED | {name: str(value) for name, value in environment.items()}
    finished = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def pip(python, *arguments, **environment):
    return run(sys.executable, "-m", "pip", "--python", python, *arguments, **environment)


def new_python(folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "bin" / "python"


def unpacked(sdist, folder):
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    return folder / sdist.name.removesuffix(".tar.gz")


def unshare(*options):
    """The prefix of a command that runs in namespaces of its own."""
    prefix = ["unshare", "--user", *options]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("this machine permits no user namespace")
    return prefix
