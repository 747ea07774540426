"""Several ranks on one device: as processes, or within this one as threads or a GPU's streams."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from pathlib import Path

import pytest

import kernrt
from kernrt._library import native

DEVICES = ["cpu", *["cuda:0"] * bool(native.call_for_text("kernrt.gpus"))]
each_device = pytest.mark.parametrize("device", DEVICES, ids=lambda name: "cpu" if name == "cpu" else "gpu")
# Seconds. Test workers share the cores and the GPU.
PATIENCE = 100


def in_threads(world_size, body):
    """What `body(rank, all_gather)` returns or raises on each rank."""
    parts, barrier = [None] * world_size, threading.Barrier(world_size, timeout=PATIENCE)

    def run(rank):
        def all_gather(own):
            parts[rank] = own
            barrier.wait()
            gathered = list(parts)
            barrier.wait()
            return gathered

        return body(rank, all_gather)

    with ThreadPoolExecutor(world_size) as pool:
        futures = [pool.submit(run, rank) for rank in range(world_size)]
    return [future.exception() or future.result() for future in futures]


def results_of(outcomes):
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def stream_of(rank):
    return _streams()[rank]


@cache
def _streams():
    """Neighbours, which CUDA gives different queues."""
    import torch

    return [torch.cuda.Stream() for _ in range(8)]


class World:
    """All ranks in this process. On a GPU they take PyTorch's tensors."""

    def __init__(self, world_size, device, timeout=PATIENCE, shots=0):
        def join(rank, all_gather):
            return kernrt.AllReduce(
                rank=rank, world_size=world_size, all_gather=all_gather, device=device, timeout=timeout
            )

        self.handles, self.on_gpu = results_of(in_threads(world_size, join)), device != "cpu"
        for handle in self.handles:
            handle._shots = shots

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for handle in self.handles:
            handle.close()

    def outcomes(self, body):
        """Of `body(handle)`, at once on all ranks. On a GPU it must not wait for its work."""
        if not self.on_gpu:
            return in_threads(len(self.handles), lambda rank, _: body(self.handles[rank]))
        import torch

        outcomes = []
        torch.cuda.synchronize()
        for handle in self.handles:
            with torch.cuda.stream(stream_of(handle.rank)):
                outcomes.append(body(handle))
        torch.cuda.synchronize()
        return outcomes

    def run(self, body):
        results = results_of(self.outcomes(body))
        for handle in self.handles:
            handle.check()
        return results


class Place:
    """A process's rank, and an all-gather through files."""

    def __init__(self, rank, world_size, folder):
        self.rank, self.world_size, self._folder, self._rounds = rank, world_size, Path(folder), count()

    def all_gather(self, own):
        number, deadline = next(self._rounds), time.monotonic() + PATIENCE
        paths = [self._folder / f"{number}-{rank}" for rank in range(self.world_size)]
        partial = paths[self.rank].with_suffix(".partial")
        partial.write_bytes(own)
        partial.rename(paths[self.rank])
        while not all(path.exists() for path in paths):
            assert time.monotonic() < deadline, "another rank has failed"
            time.sleep(0.01)
        return [path.read_bytes() for path in paths]

    def join(self, device, timeout=PATIENCE):
        return kernrt.AllReduce(
            rank=self.rank,
            world_size=self.world_size,
            all_gather=self.all_gather,
            device=device,
            timeout=timeout,
        )


def _statuses_of(processes, expected):
    """Once all have ended, or one has ended wrongly."""
    deadline = time.monotonic() + 6 * PATIENCE
    while True:
        ended = [process.poll() for process in processes]
        has_failed = any(status not in (None, wanted) for status, wanted in zip(ended, expected, strict=True))
        if has_failed or None not in ended or time.monotonic() > deadline:
            return ended
        time.sleep(0.05)


def in_processes(world_size, function, *arguments, statuses=None, **environment):
    """Call `function(place, *arguments)` in a new interpreter for each rank. They exit with `statuses`."""
    module, expected = function.__module__, statuses or [0] * world_size
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | environment
    with tempfile.TemporaryDirectory() as folder:
        logs, processes = [Path(folder, f"log{rank}") for rank in range(world_size)], []
        try:
            for rank, log in enumerate(logs):
                call = f"{function.__name__}(ranks.Place({rank}, {world_size}, {folder!r}), *{arguments!r})"
                with log.open("w") as file:
                    command = [sys.executable, "-c", f"import ranks, {module}; {module}.{call}"]
                    processes.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file))
            ended = _statuses_of(processes, expected)
        finally:
            for process in processes:
                process.kill()
        assert ended == expected, "\n".join(log.read_text() for log in logs)
