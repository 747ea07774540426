"""Tries every change on the CPU, with NumPy alone. `.ci/sanitize` runs this."""

import argparse
import ctypes
import faulthandler
import sys

import kernrt
from bad_arguments.devices import Cpu
from bad_arguments.search import search
from bad_arguments.valid_calls import valid_calls
from kernrt._declarations import OPS

parser = argparse.ArgumentParser(prog="python -m bad_arguments", description=__doc__)
parser.add_argument("ops", nargs="*", default=list(OPS), help="by default, all")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--count", type=int, help="try only about so many changes for each valid call")
options = parser.parse_args()
if unknown := set(options.ops) - OPS.keys():
    parser.error(f"no op is named {', '.join(unknown)}")

faulthandler.enable()
device, failed = Cpu(sanitized=hasattr(ctypes.CDLL(None), "__asan_init")), False
with kernrt.AllReduce(rank=0, world_size=1, all_gather=lambda own: [own], device="cpu") as group:
    calls = valid_calls(group)
    for op in options.ops:
        faults, tried = search(calls[op], device, options.seed, options.count)
        print(*faults, f"{op}: {tried} changes, {len(faults)} faults", sep="\n", flush=True)
        failed |= bool(faults) or not tried
sys.exit(failed)
