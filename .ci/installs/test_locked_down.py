"""The wheel for a user who is not root, with a read-only home and install, no compiler and no network."""

import re
import shutil
from pathlib import Path

import pytest

from commands import run, unshare

# The marked tests, and others for the ops that those skip on a CPU. Variants need a compiler.
CHOSEN = (
    "sanitizer or test_every_framework or test_add_rmsnorm or test_merge_states or test_negative_strides"
    " or test_one_request_without_a_plan or test_certain_and_empty_rows or test_views_in_place"
    " or test_top_k_of_views or test_from_probabilities"
)
EVERY_OP = ["-k", CHOSEN, "--ignore-glob=*variant*", "--ignore-glob=*jit*"]


@pytest.fixture
def locked_down(python, source, tmp_path):
    prefix = unshare("--map-user=65534", "--map-group=65534", "--net")
    home = tmp_path / "home"
    home.mkdir()
    shutil.copy(Path(__file__).with_name("ops_called.py"), home)
    folders = home, python.parents[1], source
    run("chmod", "-R", "a-w", *folders)
    variables = f"HOME={home}", f"PYTHONPATH={home}", "PATH="
    yield lambda *arguments: run(
        *prefix, "env", "--ignore-environment", "--", *variables, python, *arguments, cwd=source
    )
    run("chmod", "-R", "u+w", *folders)


def test_the_locks_hold(locked_down):
    program = """
import os, shutil, kernrt
writable = [os.access(folder, os.W_OK) for folder in (os.environ["HOME"], *kernrt.__path__)]
print(os.getuid(), any(writable), shutil.which("c++"), open("/proc/net/route").readlines()[1:])
"""
    assert locked_down("-c", program).split() == ["65534", "False", "None", "[]"]


def test_every_op_works(locked_down):
    printed = locked_down("-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "ops_called", *EVERY_OP)
    assert re.search("ops never called: (.*)", printed)[1] == "[]"
