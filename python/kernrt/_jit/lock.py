"""Keeps processes and threads from compiling one thing at once. It only saves work: writes are atomic anyway.

The kernel frees a flock when its holder dies, and compilers do not inherit it. A holder that is suspended
stops touching the file, and the others then meet at the next file.
"""

import fcntl
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 1.0
_PATIENCE_SECONDS = 30.0

_OPEN: set[int] = set()


def _close_in_child() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent's death."""
    while _OPEN:
        os.close(_OPEN.pop())


os.register_at_fork(after_in_child=_close_in_child)


@contextmanager
def locked(folder: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Raises OSError if the folder cannot be written. `on_wait` is called at most once."""
    on_wait = cache(on_wait)
    for number in itertools.count():
        descriptor = os.open(folder / f"lock{number}", os.O_RDWR | os.O_CREAT, 0o666)
        _OPEN.add(descriptor)
        try:
            if _acquire(descriptor, on_wait):
                with _heartbeat(descriptor):
                    yield
                return
        finally:
            _OPEN.discard(descriptor)
            os.close(descriptor)


def _acquire(descriptor: int, on_wait: Callable[[], None]) -> bool:
    """False if the holder shows no sign of life."""
    last_beat, silence = None, 0.0
    while silence < _PATIENCE_SECONDS:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
        except OSError:
            return True  # the file system has no locks
        else:
            return True
        time.sleep(_POLL_SECONDS)
        beat = os.fstat(descriptor).st_mtime_ns
        last_beat, silence = beat, silence + _POLL_SECONDS if beat == last_beat else 0.0
    return False


@contextmanager
def _heartbeat(descriptor: int) -> Iterator[None]:
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(descriptor)

    thread = threading.Thread(target=beat, name="kernrt-lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
