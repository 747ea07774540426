"""Every declared op gives a right result or a clean error, however its arguments are changed."""

from contextlib import ExitStack

import pytest

import kernrt
from backends import BACKENDS
from bad_arguments.devices import Cpu, Gpu
from bad_arguments.native_calls import dry_run
from bad_arguments.search import search
from bad_arguments.valid_calls import valid_calls
from kernrt._declarations import OPS

SEED = 0
# For each valid call. `.ci/sanitize` tries all on the CPU.
COUNTS = {"cpu": 16, "cuda:0": 20}
NO_GPU = not any(backend.name == "torch-gpu" for backend in BACKENDS)
GPU_MARKS = [pytest.mark.sanitizer, pytest.mark.skipif(NO_GPU, reason="needs PyTorch and a GPU")]


def one_rank(device):
    return kernrt.AllReduce(rank=0, world_size=1, all_gather=lambda own: [own], device=device.name)


@pytest.fixture(scope="module")
def calls():
    with one_rank(Cpu()) as group:
        yield valid_calls(group)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "device", [pytest.param(Cpu(), id="cpu"), pytest.param(Gpu(), id="gpu", marks=GPU_MARKS)]
)
def test_a_right_result_or_a_clean_error(device, op, calls, capfd):
    with ExitStack() as stack:
        stack.enter_context(capfd.disabled())  # the watchdog writes to stderr as it ends the process
        recorded = calls[op]
        if any("handle" in each.call.arguments for each in recorded):
            recorded = valid_calls(stack.enter_context(one_rank(device)))[op]
        faults, tried = search(recorded, device, SEED, COUNTS[device.name])
    assert not faults, "\n".join(faults)
    assert tried > len(recorded) * COUNTS[device.name] // 2


def test_valid_calls_pass_every_array_of_every_op(calls):
    for name, op in OPS.items():
        assert calls[name], f"add a call of {name} to bad_arguments/valid_calls.py"
        # Only JAX passes `after`. The changes add it, as they do any absent array.
        declared = {each.name for each in op.passed if each.is_array} - {"after"}
        assert declared <= {array for each in calls[name] for array in each.call.arrays}, name


def test_valid_calls_pass_the_checks_for_a_gpu(calls):
    """Which a dry run makes on any machine. An all-reduce belongs to its device."""
    for each in (each for recorded in calls.values() for each in recorded):
        if "handle" not in each.call.arguments:
            assert dry_run(each.call, gpu=0) >= 0
