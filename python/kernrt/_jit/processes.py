"""Runs a build's commands side by side."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

# nvcc would take unchecked flags from these.
_DROPPED_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


class CommandError(Exception):
    """Its message is what the command printed."""


def run_all(commands: Sequence[Sequence[str]], folder: Path) -> str:
    """Return what the commands print. The first failure, or an interrupt, ends the others."""
    environment = {name: value for name, value in os.environ.items() if name not in _DROPPED_VARIABLES}
    environment |= {"TMPDIR": str(folder), "PWD": str(folder)}
    waiting = list(commands)
    running: dict[subprocess.Popen[bytes], IO[bytes]] = {}
    printed = ""
    with ExitStack() as stack:
        while waiting or running:
            if waiting and len(running) < len(os.sched_getaffinity(0)):
                log: IO[bytes] = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                process = subprocess.Popen(
                    waiting.pop(0),
                    cwd=folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=0,  # so that a compiler's own children can be ended with it
                )
                stack.callback(_end, process)
                running[process] = log
                continue
            time.sleep(0.02)
            for process in [each for each in running if each.poll() is not None]:
                log = running.pop(process)
                log.seek(0)
                text = log.read().decode(errors="replace")
                if process.returncode != 0:
                    raise CommandError(text or f"the compiler ended with status {process.returncode}")
                printed += text
    return printed


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
