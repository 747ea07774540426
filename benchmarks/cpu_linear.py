"""Times `kernrt.linear` on the CPU beside PyTorch's, on the weights of two models, as a Markdown table."""

import argparse
import math
import os
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

import kernrt

# N and K of the fused QKV, the output, the fused gate and up, and the down projections.
MODELS = {
    "llama3-8b": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "smollm2-135m": [(960, 576), (576, 576), (3072, 576), (576, 1536)],
}
# The relative error of a result.
TOLERANCES = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 1e-5}
CHECKED_SIDE = 64
ROUNDS = 3


def least_seconds(
    calls: Mapping[str, Callable[[], object]], clock: Callable[[], float], budget: float
) -> dict[str, float]:
    """Each call's best time. They take turns, so that a busy moment does not fall on one alone."""
    # A first call sets things up, and could use up the whole budget.
    for call in calls.values():
        call()
    best = dict.fromkeys(calls, math.inf)
    spent = dict.fromkeys(calls, 0.0)
    for turn in range(1, ROUNDS + 1):
        for name, call in calls.items():
            while spent[name] < budget * turn / ROUNDS:
                start = clock()
                call()
                seconds = clock() - start
                best[name] = min(best[name], seconds)
                spent[name] += seconds
    return best


def relative_error(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> float:
    """Against float64, on tokens and columns from all over the result."""
    tokens, columns = (
        torch.linspace(0, size - 1, min(size, CHECKED_SIDE)).round().long() for size in out.shape
    )
    expected = x[tokens].double() @ weight[columns].double().T
    return float((out[tokens][:, columns] - expected).norm() / expected.norm())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu_linear", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256, 2048])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for each library")
    parser.add_argument("--seconds", type=float, default=0.6, help="of calls, for each library and case")
    parser.add_argument(
        "--cpu-time", action="store_true", help="count CPU time: for one thread on a busy machine"
    )
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    os.environ["KERNRT_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    clock = time.process_time if options.cpu_time else time.perf_counter

    peer_build = f"PyTorch {torch.__version__} for {torch.backends.cpu.get_cpu_capability()}"
    print(f"kernrt {kernrt.__version__}, {peer_build}, threads: {options.threads}\n")
    print("| Dtype | N x K | M | kernrt, ms | PyTorch, ms | kernrt / PyTorch |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for dtype in options.dtypes:
        for columns, depth in (shape for model in options.models for shape in MODELS[model]):
            weight = torch.empty(columns, depth, dtype=getattr(torch, dtype)).uniform_(-1, 1)
            for tokens in options.tokens:
                x = torch.randn(tokens, depth).to(weight.dtype)
                case = f"{dtype} | {columns} x {depth} | {tokens}"
                error = relative_error(kernrt.linear(x, weight), x, weight)
                if not error <= TOLERANCES[dtype]:
                    raise SystemExit(f"{case}: kernrt is wrong by {error:.2g}")
                calls = {
                    "kernrt": partial(kernrt.linear, x, weight),
                    "torch": partial(torch.nn.functional.linear, x, weight),
                }
                own, peer = least_seconds(calls, clock, options.seconds).values()
                print(f"| {case} | {own * 1e3:.3f} | {peer * 1e3:.3f} | {own / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
