"""PyTorch as one of torchrun's processes. Each runs the same scheduler, and so makes the same sums."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

import kernrt
from serving.frameworks.base import Array, Step
from serving.frameworks.torch import PyTorch


@contextmanager
def process_group(device: str | None, ways: int | None) -> Iterator[None]:
    """On Gloo, since NCCL refuses ranks that share a GPU."""
    if "LOCAL_RANK" not in os.environ:
        raise ValueError("torch needs a process for each rank: start this with torchrun --nproc-per-node N")
    if ways not in (None, started := int(os.environ["WORLD_SIZE"])):
        raise ValueError(f"--ways is {ways}, and torchrun started {started} ranks")
    if device != "cpu" and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    yield
    # Not after an error, when this could wait for ranks that have gone.
    dist.destroy_process_group()


class TorchRank(PyTorch):
    def __init__(self, device: str, dtype: str, all_reduce: str | None) -> None:
        super().__init__(device, dtype)
        self.rank, self.ways = dist.get_rank(), dist.get_world_size()
        self._kernrt = self._join_kernrt() if all_reduce == "kernrt" else None
        self._group = _join_nccl() if all_reduce == "torch" and device == "cuda" else dist.group.WORLD

    def sum_and_add_rmsnorm(
        self, x: Array, residual: Array, weight: Array, eps: float
    ) -> tuple[Array, Array]:
        if self._kernrt:
            return self._kernrt.sum_and_add_rmsnorm(x, residual, weight, eps)
        dist.all_reduce(x, group=self._group)
        return super().sum_and_add_rmsnorm(x, residual, weight, eps)

    def check(self) -> None:
        if self._kernrt:
            self._kernrt.check()

    def compile(self, step: Step) -> Step:
        # Ranks may finish loading further apart than a sum waits. A capture runs no sum, and a replay all.
        dist.barrier()
        return super().compile(step)

    def close(self) -> None:
        """No step may run afterwards."""
        dist.barrier()
        if self._kernrt:
            self._kernrt.close()

    def _join_kernrt(self) -> kernrt.AllReduce:
        def all_gather(own: bytes) -> list[bytes]:
            gathered = [b""] * self.ways
            dist.all_gather_object(gathered, own)
            return gathered

        device = torch.cuda.current_device() if self.device == "cuda" else "cpu"
        try:
            return kernrt.AllReduce(
                rank=self.rank, world_size=self.ways, all_gather=all_gather, device=device
            )
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{error}; --all-reduce torch sums with torch.distributed instead") from error


def _join_nccl() -> dist.ProcessGroup:
    ranks, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if ranks > gpus:
        raise ValueError(
            f"--all-reduce torch uses NCCL, which needs a GPU for each of {ranks} ranks, and there are {gpus}"
        )
    group = dist.new_group(backend="nccl")
    # NCCL connects in its first call, which a graph cannot capture.
    dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
    torch.cuda.synchronize()
    return group
