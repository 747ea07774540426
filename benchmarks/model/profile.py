"""Where a step's time goes."""

from collections import Counter, defaultdict

import torch

from benchmarks.model.frameworks import Repeat

NAME_WIDTH = 32


def kernel_times(repeat: Repeat) -> dict[str, tuple[int, float]]:
    """For each kernel: how often it runs, and the mean microseconds that it adds.

    Kernels overlap, so that is the time from the end of the one before it to its own end. They are named
    with their neighbours, which tell apart the products that share a kernel.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        repeat(1)
    launches = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    launches.sort(key=lambda event: event.time_range.end)
    totals: dict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    for before, launch, after in zip(launches, launches[1:], launches[2:], strict=False):
        name = f"{_short(launch.name)}, between {_short(before.name)} and {_short(after.name)}"
        totals[name] += launch.time_range.end - before.time_range.end
        counts[name] += 1
    return {name: (counts[name], total / counts[name]) for name, total in totals.items()}


def _short(name: str) -> str:
    for noise in ("void ", "kernrt::", "flashinfer::", "(anonymous namespace)::"):
        name = name.replace(noise, "")
    return name[:NAME_WIDTH]
