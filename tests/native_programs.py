"""Builds and runs the C++ programs in tests/native, which test host code that no op exposes."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent
FLAGS = [
    "-std=c++20",
    "-O2",
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    "-Wno-psabi",
    "-fno-math-errno",
]


def build(name, folder, *sources, flags=()):
    """Compile tests/native/<name>.cc into `folder`, with further sources named from the repository's root."""
    program = Path(folder) / name
    compiler = os.environ.get("CXX", "c++")
    command = [
        compiler,
        *FLAGS,
        *flags,
        "-pthread",
        "-I.",
        f"tests/native/{name}.cc",
        *sources,
        "-o",
        program,
    ]
    compiled = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
    return program


def run(program, *arguments, timeout=120, **environment):
    """Return what the program prints. It must exit with 0."""
    command = [program, *map(str, arguments)]
    finished = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=timeout
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
