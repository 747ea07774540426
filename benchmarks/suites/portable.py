"""Prefill with the kernel that GPUs other than Hopper run."""

from benchmarks.attention_case import AttentionCase
from benchmarks.harness import Suite
from benchmarks.suites.prefill import SHAPES

SUITE = Suite(
    [
        AttentionCase(name.replace("prefill", "portable"), shape, portable=True)
        for name, shape in SHAPES.items()
        if name.startswith(("prefill causal", "prefill full"))
    ],
    peers=["PyTorch FA2, contiguous"],
)
