"""What an eager call costs the host, beside the framework's own `add(out=)` and FlashInfer's call."""

import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

import torch

import kernrt
from benchmarks import attention, timing
from benchmarks.attention_peers import flashinfer_decoder, flashinfer_fa2, paged_calls
from benchmarks.attention_reference import checker
from benchmarks.harness import KERNRT, RandomTensors, Result, Suite, relative_error
from benchmarks.peers import import_flashinfer
from benchmarks.suites.rows import normalised
from benchmarks.timing import Call

ADD, FLASHINFER = "add(out=)", "FlashInfer"
ROWS, WIDTH = 64, 4096
RUN_SHAPE = attention.uniform(1, 1, 1024)
PLAN_SHAPE = attention.Shape((1,) * 256, attention.skewed_lengths(256, 128, 4096))

# Sets a call up, and returns it with the error of its result.
Contender: TypeAlias = Callable[[], tuple[Call, float]]


@dataclass(frozen=True)
class HostCase:
    name: str
    contenders: Mapping[str, Contender]
    framework: str = "torch"
    floor_us: None = None

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        if find_spec(self.framework) is None:
            return {}
        calls, errors, results = {}, {}, {}
        for name in (name for name in (KERNRT, *peers) if name in self.contenders):
            try:
                calls[name], errors[name] = self.contenders[name]()
            except Exception as exception:
                results[name] = Result.failed(exception)
        return results | {name: Result(us, errors[name]) for name, us in timing.host_times(calls).items()}


def row_op(function: Callable[..., object], is_add: bool, on_cupy: bool) -> tuple[Call, float]:
    # Not every CuPy has bf16.
    dtype = torch.float16 if on_cupy else torch.bfloat16
    random = RandomTensors("cuda")
    x, out = random.normal(ROWS, WIDTH, dtype=dtype), random.normal(ROWS, WIDTH, dtype=dtype)
    other = random.normal(*(x.shape if is_add else [WIDTH]), dtype=dtype)
    arrays = [x, other, out]
    if on_cupy:
        import cupy

        arrays = [cupy.from_dlpack(array) for array in arrays]
    call = partial(function, *arrays[:2], out=arrays[2])
    torch.cuda.synchronize()
    call()
    torch.cuda.synchronize()
    return call, relative_error(out, x.float() + other.float() if is_add else normalised(x, other))


def cupy_add() -> tuple[Call, float]:
    import cupy

    return row_op(cupy.add, is_add=True, on_cupy=True)


def decode_run(make_calls: Callable[[attention.Inputs], list[Call]]) -> tuple[Call, float]:
    inputs = attention.make_inputs(RUN_SHAPE)
    call = make_calls(inputs)[0]
    return call, checker(inputs)(call())


def kernrt_run(inputs: attention.Inputs) -> list[Call]:
    return attention.kernrt_calls(attention.make_attention(inputs.shape), inputs)


def kernrt_plan(reuses_memory: bool) -> tuple[Call, float]:
    inputs = attention.make_inputs(PLAN_SHAPE)
    call = partial(
        attention.make_attention(PLAN_SHAPE).plan, inputs.kv_lens, **attention.plan_options(inputs)
    )
    if reuses_memory:
        call = partial(call, out=call())
    return call, checker(inputs)(call().run(*inputs.layers[0], inputs.page_table))


def flashinfer_plan() -> tuple[Call, float]:
    inputs = attention.make_inputs(PLAN_SHAPE)
    wrapper, call = flashinfer_decoder(inputs)
    call()
    return call, checker(inputs)(paged_calls(wrapper.run, inputs)[0]())


class PlanOnGpu:
    name = "plan b256, time on the GPU"
    floor_us = timing.LAUNCH_US

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        try:
            call, error = kernrt_plan(reuses_memory=True)
            return {KERNRT: Result(timing.gpu_time([call] * timing.MAX_INPUT_SETS), error)}
        except Exception as exception:
            return {KERNRT: Result.failed(exception)}


class FirstCall:
    name = "import and first attention call"
    floor_us = None

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        script = Path(__file__).parents[1] / "first_call.py"
        process = subprocess.run([sys.executable, script], capture_output=True, text=True)
        if process.returncode:
            return {KERNRT: Result(failure=f"exit status {process.returncode}", traceback=process.stderr)}
        us, error = map(float, process.stdout.split())
        return {KERNRT: Result(us, error)}


SUITE = Suite(
    [
        HostCase(
            "rmsnorm(out=) from PyTorch",
            {
                KERNRT: lambda: row_op(kernrt.rmsnorm, is_add=False, on_cupy=False),
                ADD: lambda: row_op(torch.add, is_add=True, on_cupy=False),
                FLASHINFER: lambda: row_op(import_flashinfer().rmsnorm, is_add=False, on_cupy=False),
            },
        ),
        HostCase(
            "rmsnorm(out=) from CuPy",
            {KERNRT: lambda: row_op(kernrt.rmsnorm, is_add=False, on_cupy=True), ADD: cupy_add},
            framework="cupy",
        ),
        HostCase(
            "plan.run(out=), decode",
            {KERNRT: partial(decode_run, kernrt_run), FLASHINFER: partial(decode_run, flashinfer_fa2)},
        ),
        HostCase(
            "plan b256", {KERNRT: partial(kernrt_plan, reuses_memory=False), FLASHINFER: flashinfer_plan}
        ),
        HostCase(
            "plan(out=) b256", {KERNRT: partial(kernrt_plan, reuses_memory=True), FLASHINFER: flashinfer_plan}
        ),
        PlanOnGpu(),
        FirstCall(),
    ],
    peers=[ADD, FLASHINFER],
)
