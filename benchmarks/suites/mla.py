"""Multi-head latent attention, in pages of 64. Named by heads, requests, queries if several, and keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.attention import E4M3, skewed_lengths
from benchmarks.harness import KERNRT, Result, Suite, check_and_time
from benchmarks.mla import LatentShape, checker, kernrt_calls, make_inputs, make_mla, uniform
from benchmarks.mla_peers import flashinfer_fa3

FLASHINFER = "FlashInfer FA3"


@dataclass(frozen=True)
class LatentCase:
    name: str
    shape: LatentShape
    portable: bool = False  # keeps Hopper on the kernel that other GPUs run

    @property
    def floor_us(self) -> float:
        return self.shape.floor_us

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        inputs = make_inputs(self.shape)
        check = partial(check_and_time, error_of=checker(inputs))
        results = {
            KERNRT: check(lambda: kernrt_calls(make_mla(self.shape, portable=int(self.portable)), inputs))
        }
        if FLASHINFER in peers and not (self.shape.kv_dtype or self.shape.batch_invariant or self.portable):
            results[FLASHINFER] = check(partial(flashinfer_fa3, inputs))
        return results


SHAPES = {
    "mla h16 b64 kv4096": uniform(16, 64, 4096),
    "mla h32 b64 kv4096": uniform(32, 64, 4096),
    "mla h64 b64 kv4096": uniform(64, 64, 4096),
    "mla h128 b64 kv4096": uniform(128, 64, 4096),
    "mla h16 b1 kv8192": uniform(16, 1, 8192),
    "mla h128 b1 kv8192": uniform(128, 1, 8192),
    "mla h16 b64 q2 kv4096": uniform(16, 64, 4096, qo_len=2),
    "mla h128 b64 q2 kv4096": uniform(128, 64, 4096, qo_len=2),
    "mla h128 skewed b64": LatentShape((1,) * 64, skewed_lengths(64, 128, 32768), num_qo_heads=128),
    "mla h16 b64 kv4096 page1": uniform(16, 64, 4096, page_size=1),
    "mla h128 b64 kv4096 page1": uniform(128, 64, 4096, page_size=1),
    "mla h16 b64 kv4096 fp8kv": uniform(16, 64, 4096, kv_dtype=E4M3),
    "mla h128 b64 kv4096 fp8kv": uniform(128, 64, 4096, kv_dtype=E4M3),
    "mla h16 b64 kv4096 invariant": uniform(16, 64, 4096, batch_invariant=True),
    "mla h128 b64 kv4096 invariant": uniform(128, 64, 4096, batch_invariant=True),
}
PORTABLE = ["mla h16 b64 kv4096", "mla h128 b64 kv4096"]

SUITE = Suite(
    [
        *(LatentCase(name, shape) for name, shape in SHAPES.items()),
        *(LatentCase(f"{name} portable", SHAPES[name], portable=True) for name in PORTABLE),
    ],
    peers=[FLASHINFER],
)
