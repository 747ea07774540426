"""Times one contender on the cases. Each gets a process, since JAX never returns the memory that it took."""

import math
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.model.cases import Case
from benchmarks.model.frameworks import CuPy, Framework, Jax, JaxWithoutChain, PyTorch, Repeat
from benchmarks.model.inputs import Batch, Weights, make_requests, make_weights
from benchmarks.model.peer import attention_kernels, peer_step
from benchmarks.model.profile import kernel_times
from benchmarks.model.step import Step, kernrt_step

OWN, PEER = "kernrt, PyTorch", "FlashInfer and cuBLAS"
FRAMEWORKS: dict[str, type[Framework]] = {
    OWN: PyTorch,
    "kernrt, JAX": Jax,
    "kernrt, JAX, no chain": JaxWithoutChain,
    "kernrt, CuPy": CuPy,
    PEER: PyTorch,
}

ROUNDS = 5
LEAST_ROUND_US = 1e5


class Measured(NamedTuple):
    us: float
    logits: NDArray[np.float32]
    kernels: dict[str, tuple[int, float]]


def measure(contender: str, cases: Sequence[Case], profiles: bool) -> dict[str, Measured]:
    framework, results = FRAMEWORKS[contender](), {}
    for (model, is_fp8), alike in groupby(cases, lambda case: (case.model, case.is_fp8)):
        weights = make_weights(model, is_fp8, "cuda", framework.array)
        for case in alike:
            tried = _measure_case(contender, framework, case, weights, profiles)
            results[case.name] = min(tried, key=lambda measured: measured.us)
            torch.cuda.empty_cache()
        del weights
    return results


def _measure_case(
    contender: str, framework: Framework, case: Case, weights: Weights, profiles: bool
) -> Iterator[Measured]:
    caches, batch = make_requests(case, "cuda", framework.array)
    for step in _steps(contender, case, batch):
        repeat = framework.compile(step, weights, caches, batch)
        logits = framework.float32(repeat(2).logits)
        us = _step_time(repeat, math.ceil(LEAST_ROUND_US / case.floor_us))
        yield Measured(us, logits, kernel_times(repeat) if profiles else {})


def _steps(contender: str, case: Case, batch: Batch) -> Iterable[Step]:
    if contender == PEER:
        return (peer_step(case, batch, kernel) for kernel in attention_kernels(case))
    return [kernrt_step(case)]


def _step_time(repeat: Repeat, count: int) -> float:
    """By the host's clock, so that a framework's own delays count."""

    def round_us() -> float:
        start = time.perf_counter()
        repeat(count)
        return (time.perf_counter() - start) * 1e6 / count

    return statistics.median(round_us() for _ in range(ROUNDS))
