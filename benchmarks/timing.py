"""How a call is timed, and the least that it could take. All times are in microseconds."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import torch

Call: TypeAlias = Callable[[], Any]

# Measured on an H100 SXM: a 2 GB read, cuBLAS in bf16, and an empty kernel in a graph.
BYTES_PER_US = 3113e3
FLOPS_PER_US = 800e6
LAUNCH_US = 1.1

ROTATED_BYTES = 150e6
MAX_INPUT_SETS = 40
MIN_CALLS_IN_GRAPH = 8
REPLAYS = 7
PAUSE_SECONDS = 0.05

# Few enough that the driver's queue never fills, which would add the GPU's time to the host's.
HOST_CALLS_IN_BURST = 50
HOST_ROUNDS = 41


def floor_us(bytes_moved: float, flops: float = 0) -> float:
    return max(bytes_moved / BYTES_PER_US, flops / FLOPS_PER_US, LAUNCH_US)


def input_set_count(bytes_in_set: int) -> int:
    """How many sets of inputs to rotate over, so that L2 does not hold them."""
    return min(MAX_INPUT_SETS, math.ceil(ROTATED_BYTES / bytes_in_set))


def gpu_time(calls: Sequence[Call]) -> float:
    """The time of one call in a CUDA graph that rotates over `calls`, one for each input set."""
    captured = list(calls) * math.ceil(MIN_CALLS_IN_GRAPH / len(calls))
    graph = _capture(captured)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    graph.replay()
    torch.cuda.synchronize()
    # The pause makes this a burst, rather than a power-limited steady state.
    time.sleep(PAUSE_SECONDS)
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds: float = statistics.median(start.elapsed_time(end) for start, end in pairwise(events))
    return milliseconds * 1e3 / len(captured)


def _capture(calls: Sequence[Call]) -> Any:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Peers set themselves up in their first call, in ways that a capture refuses.
        calls[0]()
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


def host_times(calls: Mapping[str, Call]) -> dict[str, float]:
    """The host's time for each eager call. They take turns, so that any drift touches all alike."""
    rounds = [{name: _host_burst(call) for name, call in calls.items()} for _ in range(HOST_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def _host_burst(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(HOST_CALLS_IN_BURST):
        call()
    return (time.perf_counter() - start) * 1e6 / HOST_CALLS_IN_BURST
