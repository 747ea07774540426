"""The cache of compiled ops: what its key holds, and what it survives."""

import errno
import os
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernrt
from kernrt._jit.lock import locked
from kernrt._jit.toolchain import find_toolchain
from user_ops import fill_source, filled_by, needs_nvcc

AWKWARD = "a 'b' \"c\" $LIB $(d) `e`;"
# Loads the op in a process of its own. The second argument shortens the wait for a suspended builder.
CHILD = """
import pathlib, sys
import numpy, kernrt, kernrt._jit.lock
if len(sys.argv) > 2:
    kernrt._jit.lock._PATIENCE_SECONDS = float(sys.argv[2])
print(kernrt.jit(pathlib.Path(sys.argv[1]), None)(numpy.zeros(1, "float32")).item())
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNRT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("KERNRT_CUDA_ARCHS", "none")
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "fill.cu").write_text(fill_source(5))
    return tmp_path / "fill.cu"


def start(source, *arguments, **environment):
    command = [sys.executable, "-c", CHILD, source, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | environment, text=True, **pipes)


def finish(process):
    """Return what it said, once its op has given the right value."""
    try:
        printed, said = process.communicate(timeout=600)
    finally:
        process.kill()
    assert (process.returncode, printed) == (0, "5.0\n"), said
    return said


def run(source, **environment):
    return finish(start(source, **environment))


def no_compiler():
    return {"PATH": "", "CXX": "", "CUDACXX": ""}


def compiler_script(path, prelude):
    """A C++ compiler that runs some shell first."""
    path.write_text(f'#!/bin/sh\n{prelude}\nexec {shlex.quote(str(find_toolchain(False).cxx))} "$@"\n')
    path.chmod(0o755)
    return str(path)


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_compile_says_so_and_happens_once(source, cache):
    assert "kernrt: compiling fill for the CPU\n" in run(source)
    assert run(source) == ""
    assert len(list(cache.glob("fill-*/*.so"))) == 1


def test_threads_compile_once(source, capfd):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(filled_by, [source] * 4)) == [5] * 4
    assert capfd.readouterr().err.count("compiling") == 1


def test_the_key_holds_the_source_flags_and_headers_but_no_path(tmp_path, capfd):
    def compiles(project, expected, flag="-DTHIRD=0"):
        options = {"flags": [flag], "include_dirs": [project / "include"]}
        assert filled_by(project / "src" / "fill.cu", **options) == expected
        return "compiling" in capfd.readouterr().err

    project = tmp_path / "project"
    for name, text in {
        "src/fill.cu": fill_source("FIRST + SECOND + THIRD", '#include "../first.h"\n#include <lib/outer.h>'),
        "first.h": "#define FIRST 1",
        "include/lib/outer.h": '#include "inner.h"',
        "include/lib/inner.h": '#pragma once\n#include "outer.h"\n#define SECOND 10',
    }.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    assert compiles(project, 11)
    assert compiles(project, 111, "-DTHIRD=100")

    project = project.rename(tmp_path / AWKWARD)
    (project / "include/unused.h").write_text("#error")
    assert not compiles(project, 11)
    (project / "include/lib/inner.h").write_text("#define SECOND 20")
    assert compiles(project, 21)
    (project / "first.h").write_text("#define FIRST 2")
    assert compiles(project, 22)
    (project / "src/fill.cu").write_text(fill_source(3))
    assert compiles(project, 3)


def test_the_key_holds_the_compiler(source, tmp_path):
    run(source)
    other = compiler_script(tmp_path / "c++", '[ "$1" = --version ] && echo "a later release"')
    assert "compiling" in run(source, CXX=other)
    assert run(source) == run(source, CXX=other) == ""


def test_a_cache_is_moved_and_read_with_no_compiler(source, cache, tmp_path):
    run(source)
    moved = cache.rename(tmp_path / AWKWARD)
    for lock in moved.glob("*/lock*"):
        lock.unlink()
    # Permissions would not stop root, so look for changes instead.
    before = {path: path.stat().st_mtime_ns for path in (moved, *moved.rglob("*"))}
    assert run(source, KERNRT_CACHE_DIR=str(moved)) == ""
    assert run(source, KERNRT_CACHE_DIR=str(moved), **no_compiler()) == ""
    assert {path: path.stat().st_mtime_ns for path in (moved, *moved.rglob("*"))} == before


def test_a_cache_that_cannot_be_written_serves_a_miss_too(source):
    assert "for this process alone: cannot write to" in run(source, KERNRT_CACHE_DIR=str(source / "cache"))


def test_a_file_system_with_no_locks(source, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert filled_by(source) == 5
    assert run(source) == ""


FORKING_HOLDER = """
import os, pathlib, sys
from kernrt._jit.lock import locked
with locked(pathlib.Path(sys.argv[1]), print):
    if os.fork() == 0:
        print("forked", flush=True)
        sys.stdin.read()
    os._exit(0)
"""


def test_a_forked_child_does_not_keep_the_lock_of_its_dead_parent(tmp_path):
    command = [sys.executable, "-c", FORKING_HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"forked\n"
        holder.wait()
        with locked(tmp_path, on_wait=lambda: pytest.fail("the lock is held")):
            pass


@needs_nvcc
def test_filled_in_advance_for_several_gpus_among_awkward_folders(tmp_path, monkeypatch):
    folder = tmp_path / AWKWARD
    folder.mkdir()
    source = folder / f"{AWKWARD}.cu"
    source.write_text(fill_source("FIVE", '#include "five.h"'))
    (folder / "five.h").write_text("#define FIVE 5")
    monkeypatch.setenv("KERNRT_CACHE_DIR", str(folder / "cache"))
    assert "compiling fill for sm_80 sm_90" in run(source, KERNRT_CUDA_ARCHS="90a,8.0", TMPDIR=str(folder))
    assert run(source, KERNRT_CUDA_ARCHS="90") == ""
    for archs in ("90", "86", "none"):
        assert run(source, KERNRT_CUDA_ARCHS=archs, **no_compiler()) == ""
    for name, value in (no_compiler() | {"KERNRT_CUDA_ARCHS": "100"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(kernrt.CompileError, match="fill for sm_100 is not in the cache"):
        filled_by(source)


def test_a_damaged_library_is_never_loaded(source, cache, monkeypatch):
    run(source)
    (library,) = cache.glob("*/*.so")
    content = bytearray(library.read_bytes())
    content[len(content) // 2] ^= 1
    library.write_bytes(content)
    with monkeypatch.context() as patch:
        for name, value in no_compiler().items():
            patch.setenv(name, value)
        with pytest.raises(kernrt.CompileError, match="is damaged in the cache"):
            filled_by(source)
    assert "again, since its cached library is damaged" in run(source)
    assert run(source) == ""


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "suspended"])
def test_eight_processes_and_a_builder_stopped_midway(source, cache, tmp_path, monkeypatch, stop):
    # The first compile stalls. It outlives its builder, and goes on only after the others have finished.
    stalled, gate, ended = (shlex.quote(str(tmp_path / name)) for name in ("stalled", "gate", "ended"))
    prelude = f"""if [ "$1" != --version ] && mkdir {stalled} 2>/dev/null; then
      until [ -e {gate} ]; do sleep 0.1; done
      "$0" "$@"; touch {ended}; exit
    fi"""
    monkeypatch.setenv("CXX", compiler_script(tmp_path / "c++", prelude))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    builder, others = start(source), []
    try:
        wait_until((tmp_path / "stalled").exists)
        # A killed builder must free the lock by itself, so then the others never give up on it.
        others = [start(source, "inf" if stop == signal.SIGKILL else "5") for _ in range(7)]
        for process in others:
            assert "waiting for another process" in process.stderr.readline()
        builder.send_signal(stop)
        assert sum("compiling" in finish(process) for process in others) == 1
    finally:
        (tmp_path / "gate").touch()
        for process in (builder, *others):
            process.kill()
            process.communicate()
    wait_until((tmp_path / "ended").exists)
    assert run(source) == ""

    (library,) = cache.glob("*/*.so")
    os.truncate(library, library.stat().st_size // 2)
    said = [finish(process) for process in [start(source) for _ in range(8)]]
    assert sum("its cached library is damaged" in each for each in said) == 1
    assert len(list(cache.glob("*/*.so"))) == 1
    assert run(source) == ""
