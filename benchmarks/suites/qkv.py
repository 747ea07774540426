"""`rope_and_append` beside kernrt's own separate ops, on views of a bf16 QKV projection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

import kernrt
from benchmarks import timing
from benchmarks.harness import (
    BF16_BYTES,
    KERNRT,
    TOLERANCE,
    RandomTensors,
    Result,
    Suite,
    Tensor,
    check_and_time,
    relative_error,
)
from benchmarks.timing import Call

IN_PARTS = "kernrt, in parts"
QO_HEADS, KV_HEADS, PAGE_SIZE = 32, 8, 16
EPS, THETA = 1e-6, 1e4
FP8_SCALE = 0.05
# One rounding to e4m3, beside those to bf16.
FP8_TOLERANCE = 2**-4 + TOLERANCE


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    positions: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    scale: float | None


# Each contender gives the new q, and the inputs, whose caches it has filled.
Outcome = tuple[Tensor, Inputs]


def fused(inputs: Inputs) -> Outcome:
    q, k, v, positions, k_cache, v_cache, slots, q_weight, k_weight, scale = inputs
    q, _, _ = kernrt.rope_and_append(
        q,
        k,
        v,
        positions,
        k_cache,
        v_cache,
        slots,
        q_weight=q_weight,
        k_weight=k_weight,
        k_scale=scale,
        v_scale=scale,
    )
    return q, inputs


def in_parts(inputs: Inputs) -> Outcome:
    q, k, v, positions, k_cache, v_cache, slots, q_weight, k_weight, scale = inputs
    if q_weight is not None:
        kernrt.rmsnorm(q, q_weight, out=q)
        kernrt.rmsnorm(k, k_weight, out=k)
    kernrt.rope(q, k, positions)
    kernrt.append_kv(k, v, k_cache, v_cache, slots, k_scale=scale, v_scale=scale)
    return q, inputs


CONTENDERS = {KERNRT: fused, IN_PARTS: in_parts}


def rotated(x: Tensor, weight: Tensor | None, positions: Tensor) -> Tensor:
    x, dim = x.float(), x.shape[-1]
    if weight is not None:
        x = x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight.float()
    angles = positions[:, None, None] * THETA ** (-torch.arange(0, dim, 2, device=x.device) / dim)
    (first, second), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


@dataclass(frozen=True)
class QkvCase:
    tokens: int
    norm: bool = False
    fp8: bool = False
    dim: int = 128

    @property
    def name(self) -> str:
        shape = f"{self.tokens}x({QO_HEADS}+2x{KV_HEADS})x{self.dim}"
        return f"rope_and_append {shape}" + " norm" * self.norm + " fp8kv" * self.fp8

    @property
    def bytes_read(self) -> int:
        return self.tokens * (QO_HEADS + 2 * KV_HEADS) * self.dim * BF16_BYTES

    @property
    def floor_us(self) -> float:
        saved = self.tokens * 2 * KV_HEADS * self.dim if self.fp8 else 0
        return timing.floor_us(2 * self.bytes_read - saved)

    @property
    def tolerance(self) -> float:
        return FP8_TOLERANCE if self.fp8 else TOLERANCE

    def make_inputs(self, random: RandomTensors) -> Inputs:
        qkv = random.normal(self.tokens, QO_HEADS + 2 * KV_HEADS, self.dim)
        q, k, v = qkv.split([QO_HEADS, KV_HEADS, KV_HEADS], dim=1)
        pages, dtype = self.tokens // PAGE_SIZE + 1, torch.float8_e4m3fn if self.fp8 else torch.bfloat16
        k_cache, v_cache = torch.zeros(
            2, pages, PAGE_SIZE, KV_HEADS, self.dim, dtype=dtype, device=random.device
        )
        positions, slots = (
            random.permutation(self.tokens) + 1,
            random.permutation(pages * PAGE_SIZE)[: self.tokens],
        )
        q_weight, k_weight = (random.normal(self.dim) if self.norm else None for _ in range(2))
        scale = FP8_SCALE if self.fp8 else None
        return Inputs(q, k, v, positions, k_cache, v_cache, slots, q_weight, k_weight, scale)

    def make_calls(self, contender: str, device: str = "cuda") -> list[Call]:
        random, count = RandomTensors(device), timing.input_set_count(self.bytes_read)
        return [partial(CONTENDERS[contender], self.make_inputs(random)) for _ in range(count)]

    def checker(self, device: str = "cuda") -> Callable[[Outcome], float]:
        first = self.make_inputs(RandomTensors(device))
        expected = [
            rotated(first.q, first.q_weight, first.positions),
            rotated(first.k, first.k_weight, first.positions),
            first.v.float(),
        ]

        def error_of(outcome: Outcome) -> float:
            q, inputs = outcome
            caches = inputs.k_cache, inputs.v_cache
            stored = [cache.float().flatten(0, 1)[inputs.slots] * (inputs.scale or 1) for cache in caches]
            return max(relative_error(*pair) for pair in zip([q, *stored], expected, strict=True))

        return error_of

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        error_of = self.checker()
        return {
            name: check_and_time(partial(self.make_calls, name), error_of, self.tolerance)
            for name in (KERNRT, *peers)
        }


SUITE = Suite(
    [
        *(
            QkvCase(tokens, norm, fp8)
            for tokens in (1, 64, 8192)
            for norm in (False, True)
            for fp8 in (False, True)
        ),
        QkvCase(256, norm=True),
        *(QkvCase(8192, norm=True, dim=dim) for dim in (72, 256)),
    ],
    peers=[IN_PARTS],
)
