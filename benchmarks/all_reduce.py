"""Time `kernrt.AllReduce` beside NCCL, in bfloat16 with a rank for each GPU.

torchrun --standalone --nproc-per-node 8 -m benchmarks.all_reduce
"""

import argparse
import os
import sys
from functools import partial

import torch
import torch.distributed as distributed

import kernrt
from benchmarks import report
from benchmarks.harness import Tensor
from benchmarks.timing import Call, gpu_time

TOKENS = (1, 8, 32, 128, 512, 2048, 8192)
# So many that the wait for the last rank to launch its graph is a small part.
CALLS_IN_GRAPH = 50


def all_gather(own: bytes) -> list[bytes]:
    gathered = [b""] * distributed.get_world_size()
    distributed.all_gather_object(gathered, own)
    return gathered


def slowest_time(call: Call) -> float:
    distributed.barrier()
    time = torch.tensor(gpu_time([call] * CALLS_IN_GRAPH), device="cuda")
    distributed.all_reduce(time, distributed.ReduceOp.MAX)
    return float(time)


def nccl_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    distributed.all_reduce(x)
    kernrt.add_rmsnorm(x, residual, weight)


def times_for(handle: kernrt.AllReduce, tokens: int, hidden: int) -> list[float]:
    # Small integers, whose sum is exact in any order.
    x = torch.randint(-8, 8, (tokens, hidden), device="cuda").bfloat16()
    result = handle.sum(x)
    distributed.all_reduce(x)
    if not torch.equal(result, x):
        sys.exit(f"kernrt and NCCL disagree at {tokens} tokens on rank {handle.rank}")
    # Zeros, since sums in place would overflow. No contender's time depends on the values.
    x, residual, weight = x.zero_(), torch.zeros_like(x), x.new_ones(hidden)
    calls = (
        partial(handle.sum, x, out=x),
        partial(distributed.all_reduce, x),
        partial(handle.sum_and_add_rmsnorm, x, residual, weight),
        partial(nccl_and_norm, x, residual, weight),
    )
    times = [slowest_time(call) for call in calls]
    handle.check()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchrun ... -m benchmarks.all_reduce", description=__doc__)
    parser.add_argument("--hidden", type=int, default=8192, help="the width (default: %(default)s)")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
        parser.error(f"it needs a GPU for each rank, and PyTorch finds {torch.cuda.device_count()}")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    distributed.init_process_group("nccl", device_id=device)
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(rank)
    lines = ["| Tokens | kernrt | NCCL | kernrt with the norm | NCCL, then the norm |", "| ---: " * 5 + "|"]
    with kernrt.AllReduce(rank=rank, world_size=world_size, all_gather=all_gather, device=device) as handle:
        for tokens in TOKENS:
            times = " | ".join(f"{time:.1f}" for time in times_for(handle, tokens, options.hidden))
            lines.append(f"| {tokens} | {times} |")
    if rank == 0:
        machine = ", ".join(f"{name} {version}" for name, version in report.describe_machine().items())
        print("\n".join(lines), f"\n\nMicroseconds on {world_size} ranks. {machine}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
