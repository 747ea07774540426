"""Ranks that die, never arrive, disagree, or cannot reach each other; and bad arguments."""

import copy
import os
import re
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import kernrt
from backends import Backend, Torch, on
from ranks import World, each_device, in_processes, in_threads

ONES = np.ones((4, 4096), np.float32)


def backend_of(device):
    return Backend() if device == "cpu" else Torch(on_gpu=True)


def shared_memory():
    """What this process holds of the CPU form, and all that has a name."""
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    held = [
        each for each in [*links, *Path("/proc/self/maps").read_text().splitlines()] if "all-reduce" in each
    ]
    return held + [path.name for path in Path("/dev/shm").glob("*kernrt*")]


def assert_fails_for_good(handle, backend, message):
    """The CPU raises at once. A GPU gives NaN, and raises when it is next asked."""
    x = backend.array(ONES)
    if backend.on_gpu:
        assert np.isnan(backend.numpy(handle.sum(x))).all()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            handle.sum(x)
        with pytest.raises(RuntimeError, match=message):
            handle.check()


def lose_a_rank(place, device):
    backend = backend_of(device)
    x = backend.array(ONES)
    # Long enough for the others to get their turn on a busy machine.
    with place.join(device, timeout=8) as handle:
        for _ in range(5):
            assert (backend.numpy(handle.sum(x)) == 3).all()
        if place.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        assert_fails_for_good(handle, backend, "rank 1 did not arrive within the timeout of rank [02]")
    assert not shared_memory()


@each_device
def test_a_killed_rank_gives_the_others_an_error(device):
    in_processes(3, lose_a_rank, device, statuses=[0, -signal.SIGKILL, 0])
    assert not shared_memory()


@each_device
def test_a_rank_that_never_arrives_learns_of_it_too(device):
    with World(2, device, timeout=0.2) as world:
        for handle in world.handles:
            assert_fails_for_good(
                handle, backend_of(device), "rank 1 did not arrive within the timeout of rank 0"
            )


@on(framework="torch", gpu=True)
def test_a_replay_that_times_out_gives_nan_and_later_ones_do_not_wait(backend):
    import torch

    with World(2, "cuda:0", timeout=0.2) as world:
        x, graph = backend.array(ONES), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            out = world.handles[0].sum(x)
        for _ in range(5000):  # which would otherwise take a quarter of an hour
            graph.replay()
        assert out.isnan().all()
        with pytest.raises(RuntimeError, match="rank 1 did not arrive"):
            world.handles[0].check()


@each_device
@pytest.mark.parametrize(
    "other", [ONES[:1], ONES.reshape(8, -1), ONES.astype(np.float16)], ids=["rows", "shape", "dtype"]
)
def test_ranks_that_disagree(device, other):
    backend = backend_of(device)
    arrays = [backend.array(x) for x in (ONES, other)]
    with World(2, device) as world:
        world.outcomes(lambda handle: handle.sum(arrays[handle.rank], out=arrays[handle.rank]))
        for handle, array in zip(world.handles, arrays, strict=True):
            assert not backend.on_gpu or array.isnan().all()
            with pytest.raises(
                RuntimeError, match=r"made another call than rank [01]: the op, the dtype or the shape"
            ):
                handle.check()


def test_two_calls_at_once_on_one_handle():
    with World(2, "cpu") as world:
        refused = threading.Event()

        def call(thread, _):
            if thread == 2:
                refused.wait()
                return world.handles[1].sum(ONES)
            try:
                return world.handles[0].sum(ONES)
            finally:
                refused.set()

        outcomes = in_threads(3, call)
    [error] = [each for each in outcomes if isinstance(each, RuntimeError)]
    assert "another call on this handle is under way" in str(error)
    assert all((each == 2).all() for each in outcomes if each is not error)


def errors_of_joining(world_size, change=lambda rank, options: None):
    def join(rank, all_gather):
        options = {"rank": rank, "world_size": world_size, "all_gather": all_gather, "device": "cpu"}
        change(rank, options)
        return kernrt.AllReduce(**options)

    errors = in_threads(world_size, join)
    assert not shared_memory()
    return errors


def altering(change):
    """An all-gather that changes what rank 1 says in the first round."""

    def wrap(rank, options):
        gather, rounds = options["all_gather"], iter([change] if rank == 1 else [])
        options["all_gather"] = lambda own: gather(next(rounds, bytes)(own))

    return wrap


BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
OWN_PID = os.getpid().to_bytes(8, "little")
SET_UPS = {
    "a bad option": (
        lambda rank, options: options.update(timeout=-1 if rank == 1 else 5),
        "ValueError.*on rank 1, timeout is -1",
    ),
    "no such GPU": (
        lambda rank, options: options.update(device="cuda:63" if rank == 1 else "cpu"),
        "on rank 1, (the GPU's index is 63|.*CPU kernels only)",
    ),
    "one rank twice": (
        lambda _, options: options.update(rank=0),
        "ValueError.*in place 1 of 3, the bytes of rank 0",
    ),
    "another machine": (
        altering(lambda own: own.replace(BOOT_ID, BOOT_ID[::-1])),
        "RuntimeError.*rank 1 is on another machine.*use Gloo",
    ),
    "another version": (
        altering(lambda own: b"9" + own[1:]),
        "ValueError.*rank 1 has kernrt '9",
    ),
    "a process that is not seen": (
        altering(lambda own: own.replace(OWN_PID, (2**40).to_bytes(8, "little"))),
        "RuntimeError.*on rank 0, cannot share the memory of rank 1",
    ),
}


@pytest.mark.parametrize(("change", "message"), SET_UPS.values(), ids=SET_UPS)
def test_a_set_up_that_fails_on_one_rank_fails_on_all(change, message):
    for error in errors_of_joining(3, change):
        assert re.search(message, repr(error)), error


@on(framework="torch", gpu=True)
def test_without_peer_access_the_error_names_nccl(backend):
    """Rank 1 passes for another process, so rank 0 tries an IPC handle that CUDA will not open."""

    def change(rank, options):
        options["device"] = "cuda:0"
        altering(lambda own: own.replace(OWN_PID, (2**40).to_bytes(8, "little")))(rank, options)

    for error in errors_of_joining(2, change):
        assert re.search(r"RuntimeError.*no peer access to the GPU of rank [01].*Use NCCL", repr(error)), (
            error
        )
    assert kernrt.silu_and_mul(backend.array(ONES)).isfinite().all()


def raising(_):
    raise KeyError("the store is gone")


BAD_OPTIONS = [
    ({"world_size": 9}, ValueError, "world_size is 9, expected 1 to 8"),
    ({"world_size": 2**64 + 1}, ValueError, "world_size is 18446744073709551617"),
    ({"rank": 1}, ValueError, "rank is 1, expected 0 to 0"),
    ({"rank": "0"}, TypeError, "rank is '0', expected an integer"),
    ({"device": "cuda"}, ValueError, "device is 'cuda', expected 'cpu' or a GPU with its index"),
    ({"device": -1}, ValueError, "device is -1"),
    ({"timeout": float("nan")}, ValueError, "timeout is nan"),
    ({"all_gather": None}, TypeError, "all_gather is None"),
    ({"all_gather": lambda own: None}, TypeError, "all_gather returned a NoneType"),
    ({"all_gather": lambda own: own}, TypeError, "all_gather returned a bytes"),
    ({"all_gather": lambda own: [own, own]}, ValueError, "expected world_size = 1 of"),
    ({"all_gather": raising}, KeyError, "the store is gone"),
]


@pytest.mark.parametrize(("options", "error", "message"), BAD_OPTIONS)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        kernrt.AllReduce(
            **{"rank": 0, "world_size": 1, "all_gather": lambda own: [own], "device": "cpu"} | options
        )
    assert not shared_memory()


def test_bad_arguments_leave_the_handle_usable(backend):
    with World(1, "cuda:0" if backend.on_gpu else "cpu") as world:
        [handle], x = world.handles, backend.array(ONES)
        with pytest.raises(TypeError, match="x has dtype int32"):
            handle.sum(backend.array(ONES.astype(np.int32)))
        with pytest.raises(ValueError, match="out has shape"):
            handle.sum(x, out=backend.array(ONES[:2]))
        with pytest.raises(ValueError, match="weight has shape"):
            handle.sum_and_add_rmsnorm(x, backend.array(ONES), backend.array(ONES[0, :5]))
        assert (backend.numpy(handle.sum(x)) == 1).all()
        with pytest.raises(TypeError, match="cannot be copied or pickled"):
            copy.copy(handle)
    handle.close()
    with pytest.raises(ValueError, match="the handle has been closed"):
        handle.sum(x)
    assert not shared_memory()


@on(gpu=True)
def test_an_array_on_another_device(backend):
    with World(1, "cpu") as world, pytest.raises(ValueError, match="expected the handle's device, cpu"):
        world.handles[0].sum(backend.array(ONES))


def use_after_fork(place):
    with place.join("cpu") as handle:
        if os.fork() == 0:
            with pytest.raises(ValueError, match="the handle is that of a parent process"):
                handle.sum(ONES)
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        assert (handle.sum(ONES) == 1).all()


def test_a_forked_child_cannot_use_it():
    in_processes(1, use_after_fork)
