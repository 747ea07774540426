"""Runs Python in a new interpreter, for what depends on a cold start or on the environment."""

import os
import subprocess
import sys
from pathlib import Path


def python(*arguments, **environment):
    """Return what the interpreter prints. It must exit with 0, and can import what the tests can."""
    tests = Path(__file__).parent
    path = os.pathsep.join(
        filter(None, [str(tests), str(tests.parent / "examples"), os.environ.get("PYTHONPATH")])
    )
    environment = os.environ | {"PYTHONPATH": path} | environment
    finished = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def call(function, *arguments, **environment):
    """Call a module's function, with arguments that are literals."""
    module = function.__module__
    return python("-c", f"import {module}; {module}.{function.__name__}(*{arguments!r})", **environment)
