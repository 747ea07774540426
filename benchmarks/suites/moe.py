"""Layers of experts, named by hidden x intermediate size, and their steps alone. A token chooses 8."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import kernrt
from benchmarks import moe, timing
from benchmarks.gemm import PYTORCH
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

TOP_K = 8
WORD_BYTES = 4
QWEN = moe.Layer("bf16", 128, 128, TOP_K, 2048, 768)  # Qwen3-30B-A3B
DEEPSEEK = moe.Layer("fp8 block", 256, 32, TOP_K, 7168, 2048)  # V3, over 8 GPUs
GROUPS, TOP_GROUPS, ROUTED_SCALE = 8, 4, 2.5
# The share of tokens that may differ: rounding decides a few choices in 100,000.
ROUTING_TOLERANCE = 1e-3


@dataclass(frozen=True)
class StepCase:
    """The contenders take the arguments of one input set. `error` takes a result and PyTorch's."""

    name: str
    bytes_moved: int
    make_arguments: Callable[[RandomTensors], tuple[Any, ...]]
    contenders: Mapping[str, Callable[..., Any]]
    error: Callable[[Any, Any], float]
    tolerance: float = 0

    @property
    def floor_us(self) -> float:
        return timing.floor_us(self.bytes_moved)

    def make_calls(self, contender: str, device: str = "cuda") -> list[Call]:
        random, count = RandomTensors(device), max(timing.input_set_count(self.bytes_moved), 2)
        return [partial(self.contenders[contender], *self.make_arguments(random)) for _ in range(count)]

    def checker(self, device: str = "cuda") -> Callable[[Any], float]:
        expected = self.contenders[PYTORCH](*self.make_arguments(RandomTensors(device)))
        return lambda result: self.error(result, expected)

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        error_of = self.checker()
        names = [name for name in (KERNRT, *peers) if name in self.contenders]
        return {
            name: check_and_time(partial(self.make_calls, name), error_of, self.tolerance) for name in names
        }


def share_unequal(actual: Tensor, expected: Tensor) -> float:
    return float((actual != expected).float().mean())


def share_misrouted(experts: int, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    by_expert = [
        weights.new_zeros(len(ids), experts).scatter_(1, ids.long(), weights)
        for weights, ids in (actual, expected)
    ]
    return float((~torch.isclose(by_expert[0], by_expert[1])).any(-1).float().mean())


def softmax_gate_in_pytorch(logits: Tensor) -> tuple[Tensor, Tensor]:
    chosen, ids = logits.topk(TOP_K)
    return chosen.softmax(-1), ids


def grouped_gate_in_pytorch(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid()
    groups = (scores + bias).unflatten(1, (GROUPS, -1))
    dropped = groups.topk(2).values.sum(-1).topk(GROUPS - TOP_GROUPS, largest=False, sorted=False).indices
    groups.scatter_(1, dropped[..., None].expand(-1, -1, groups.shape[-1]), -torch.inf)
    ids = groups.flatten(1).topk(TOP_K).indices
    weights = scores.gather(1, ids)
    return weights * (ROUTED_SCALE / weights.sum(-1, keepdim=True)), ids


def softmax_gate(tokens: int) -> StepCase:
    return StepCase(
        name=f"moe_route softmax e{QWEN.experts} t{tokens}",
        bytes_moved=tokens * (QWEN.experts + 2 * TOP_K) * WORD_BYTES,
        make_arguments=lambda random: (random.normal(tokens, QWEN.experts, dtype=torch.float32),),
        contenders={
            KERNRT: partial(kernrt.moe_route, top_k=TOP_K, renormalize=True),
            PYTORCH: softmax_gate_in_pytorch,
        },
        error=partial(share_misrouted, QWEN.experts),
        tolerance=ROUTING_TOLERANCE,
    )


def grouped_gate(tokens: int) -> StepCase:
    def route(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return kernrt.moe_route(
            logits,
            TOP_K,
            scoring="sigmoid",
            renormalize=True,
            bias=bias,
            num_groups=GROUPS,
            top_groups=TOP_GROUPS,
            scale=ROUTED_SCALE,
        )

    experts = DEEPSEEK.experts
    return StepCase(
        name=f"moe_route grouped e{experts} t{tokens}",
        bytes_moved=tokens * (experts + 2 * TOP_K) * WORD_BYTES,
        make_arguments=lambda random: (
            random.normal(tokens, experts, dtype=torch.float32),
            random.uniform(experts) / 4,
        ),
        contenders={KERNRT: route, PYTORCH: grouped_gate_in_pytorch},
        error=partial(share_misrouted, experts),
        tolerance=ROUTING_TOLERANCE,
    )


def make_choices(random: RandomTensors, tokens: int) -> tuple[Tensor, Tensor]:
    every_expert = torch.arange(QWEN.experts, dtype=torch.int32, device=random.device)
    return moe.random_ids(random, tokens, QWEN.experts, TOP_K), every_expert


def make_order(random: RandomTensors, tokens: int) -> Tensor:
    return moe.sort_in_pytorch(*make_choices(random, tokens))[1]


def sort(tokens: int) -> StepCase:
    def in_kernrt(ids: Tensor, every_expert: Tensor) -> tuple[Tensor, ...]:
        indptr, order, positions, _ = kernrt.moe_sort(ids, len(every_expert))
        return indptr[1:], order, positions.flatten()

    def in_pytorch(ids: Tensor, every_expert: Tensor) -> tuple[Tensor, ...]:
        ends, order = moe.sort_in_pytorch(ids, every_expert)
        return ends, order, moe.positions_in_pytorch(order)

    return StepCase(
        name=f"moe_sort e{QWEN.experts} t{tokens}",
        bytes_moved=3 * tokens * TOP_K * WORD_BYTES,
        make_arguments=partial(make_choices, tokens=tokens),
        contenders={KERNRT: in_kernrt, PYTORCH: in_pytorch},
        error=lambda actual, expected: max(map(share_unequal, actual, expected)),
    )


def permute(tokens: int) -> StepCase:
    return StepCase(
        name=f"moe_permute {QWEN.hidden} t{tokens}",
        bytes_moved=tokens * (1 + TOP_K) * QWEN.hidden * BF16_BYTES,
        make_arguments=lambda random: (
            random.normal(tokens, QWEN.hidden),
            make_order(random, tokens).int(),
            TOP_K,
        ),
        contenders={KERNRT: kernrt.moe_permute, PYTORCH: moe.permute_in_pytorch},
        error=share_unequal,
    )


def combine(tokens: int) -> StepCase:
    return StepCase(
        name=f"moe_combine {QWEN.hidden} t{tokens}",
        bytes_moved=tokens * (TOP_K + 1) * QWEN.hidden * BF16_BYTES,
        make_arguments=lambda random: (
            random.normal(tokens * TOP_K, QWEN.hidden),
            moe.positions_in_pytorch(make_order(random, tokens)).int().view(tokens, TOP_K),
            random.uniform(tokens, TOP_K),
        ),
        contenders={KERNRT: kernrt.moe_combine, PYTORCH: moe.combine_in_pytorch},
        error=relative_error,
        tolerance=TOLERANCE,
    )


STEPS = softmax_gate, grouped_gate, sort, permute, combine

SUITE = Suite(
    [
        *(moe.LayerCase(QWEN, tokens) for tokens in (1, 4, 16, 64, 512, 4096)),
        *(moe.LayerCase(replace(QWEN, form="fp8 block"), tokens) for tokens in (1, 64, 4096)),
        *(moe.LayerCase(DEEPSEEK, tokens) for tokens in (64, 4096)),
        *(step(tokens) for step in STEPS for tokens in (1, 64, 4096)),
    ],
    peers=[PYTORCH],
)
