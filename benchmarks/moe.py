"""A layer of experts as a case: its inputs, its reference, and the calls of kernrt and of PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from statistics import mean
from typing import Any

import torch

import kernrt
from benchmarks import timing
from benchmarks.gemm import BLOCK, CHECKED_ROWS, FORMATS, PYTORCH, Operand, make_operand
from benchmarks.harness import BF16_BYTES, KERNRT, TOLERANCE, RandomTensors, Result, Tensor, check_and_time
from benchmarks.timing import Call

# Calls take turns over routings and over copies of the weights, so that none finds its experts in L2.
ROUTINGS = 8
WEIGHT_COPIES = 2
# One rounding to e4m3, that of the activation, which the reference leaves out.
FP8_TOLERANCE = 2.0**-4
E4M3_MAX = 448


@dataclass(frozen=True)
class Layer:
    """One GPU's share of it, which is the last `local_experts`. The weights are "bf16" or "fp8 block"."""

    form: str
    experts: int
    local_experts: int
    top_k: int
    hidden: int
    intermediate: int

    @property
    def first_expert(self) -> int:
        return self.experts - self.local_experts

    @property
    def is_fp8(self) -> bool:
        return FORMATS[self.form].bits == 8


@dataclass(frozen=True)
class Inputs:
    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up: Operand
    down: Operand


def random_ids(random: RandomTensors, tokens: int, experts: int, top_k: int) -> Tensor:
    return random.uniform(tokens, experts).topk(top_k).indices.int()


@lru_cache(maxsize=1)
def make_experts(layer: Layer, device: str) -> list[tuple[Operand, Operand]]:
    """Each copy's `gate_up` and `down`, which keep the scale of their inputs."""
    random = RandomTensors(device)
    random.generator.manual_seed(1)  # or else they would begin as x does

    def projection(rows: int, columns: int) -> Operand:
        weight = make_operand(random, FORMATS[layer.form], (layer.local_experts, rows, columns), True, False)
        (weight.values if weight.scale is None else weight.scale).div_(weight.real().std() * columns**0.5)
        return weight

    return [
        (projection(2 * layer.intermediate, layer.hidden), projection(layer.hidden, layer.intermediate))
        for _ in range(WEIGHT_COPIES)
    ]


def rounded_to_e4m3(x: Tensor) -> Tensor:
    groups = x.unflatten(-1, (-1, BLOCK))
    scales = groups.abs().amax(-1, keepdim=True) / E4M3_MAX
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


def reference(layer: Layer, inputs: Inputs, tokens: Sequence[int]) -> Tensor:
    x, ids, weights = (
        inputs.x[tokens].float(),
        inputs.ids[tokens] - layer.first_expert,
        inputs.weights[tokens],
    )
    x = rounded_to_e4m3(x) if layer.is_fp8 else x
    out = torch.zeros_like(x)
    for expert in ids[ids >= 0].unique().tolist():
        rows, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[rows] @ inputs.gate_up.real(expert).T).chunk(2, -1)
        results = (torch.nn.functional.silu(gate) * up) @ inputs.down.real(expert).T
        out[rows] += weights[rows, choices, None] * results
    return out


@dataclass(frozen=True)
class LayerCase:
    """Each token chooses its experts at random, all alike."""

    layer: Layer
    tokens: int

    @property
    def name(self) -> str:
        layer = self.layer
        experts = f"e{layer.local_experts}" + f" of {layer.experts}" * (layer.first_expert > 0)
        return f"moe {layer.form} {experts} {layer.hidden}x{layer.intermediate} t{self.tokens}"

    @cached_property
    def routings(self) -> list[Tensor]:
        random = RandomTensors("cpu")
        return [
            random_ids(random, self.tokens, self.layer.experts, self.layer.top_k) for _ in range(ROUTINGS)
        ]

    @property
    def floor_us(self) -> float:
        """The bytes are those of the experts that some token has chosen."""
        elements = 3 * self.layer.hidden * self.layer.intermediate
        gain = 2 if self.layer.is_fp8 else 1  # over bf16, in bytes and in the rate of products alike
        chosen = [ids[ids >= self.layer.first_expert] for ids in self.routings]
        return mean(
            timing.floor_us(len(ids.unique()) * elements * BF16_BYTES / gain, 2 * len(ids) * elements / gain)
            for ids in chosen
        )

    @property
    def tolerance(self) -> float:
        return FP8_TOLERANCE if self.layer.is_fp8 else TOLERANCE

    @property
    def contenders(self) -> dict[str, Callable[[Layer, Inputs], Call]]:
        has_peer = not self.layer.is_fp8 and self.layer.first_expert == 0
        return {KERNRT: kernrt_call} | ({PYTORCH: grouped_mm_call} if has_peer else {})

    def make_inputs(self, device: str) -> list[Inputs]:
        random, copies = RandomTensors(device), make_experts(self.layer, device)
        return [
            Inputs(
                random.normal(self.tokens, self.layer.hidden),
                ids.to(device),
                random.uniform(*ids.shape).softmax(-1),
                *copies[at % len(copies)],
            )
            for at, ids in enumerate(self.routings)
        ]

    def make_calls(self, contender: str, inputs: Sequence[Inputs]) -> list[Call]:
        return [self.contenders[contender](self.layer, each) for each in inputs]

    def checker(self, inputs: Inputs) -> Callable[[Any], float]:
        """Compares a sample of tokens. A NaN in any other, which was not written, fails too."""
        tokens = sorted({at * (self.tokens - 1) // (CHECKED_ROWS - 1) for at in range(CHECKED_ROWS)})
        expected = reference(self.layer, inputs, tokens)
        # A token with no local expert gives zeros.
        lengths = expected.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)

        def error_of(out: Tensor) -> float:
            errors = (out[tokens] - expected).norm(dim=-1) / lengths
            return torch.inf if out.isnan().any() else float(errors.max())

        return error_of

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        inputs = self.make_inputs("cuda")
        error_of = self.checker(inputs[0])
        return {
            name: check_and_time(partial(self.make_calls, name, inputs), error_of, self.tolerance)
            for name in (KERNRT, *peers)
            if name in self.contenders
        }


def kernrt_call(layer: Layer, inputs: Inputs) -> Call:
    options = {"out": torch.full_like(inputs.x, torch.nan)}
    if layer.is_fp8:
        scales = {"gate_up_scale": inputs.gate_up.scale, "down_scale": inputs.down.scale}
        options |= {"block": (BLOCK, BLOCK), **scales}
    if layer.first_expert > 0:
        ids = torch.arange(layer.experts, dtype=torch.int32, device=inputs.x.device)
        options["expert_map"] = (ids - layer.first_expert).clamp(min=-1)
    arguments = inputs.x, inputs.ids, inputs.weights, inputs.gate_up.values, inputs.down.values
    return partial(kernrt.moe, *arguments, **options)


def sort_in_pytorch(ids: Tensor, every_expert: Tensor) -> tuple[Tensor, Tensor]:
    """Where each expert's rows end, and the choice in each row. `bincount` would synchronise."""
    sorted_ids, order = ids.flatten().sort(stable=True)
    return torch.searchsorted(sorted_ids, every_expert, right=True, out_int32=True), order


def positions_in_pytorch(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def permute_in_pytorch(x: Tensor, order: Tensor, top_k: int) -> Tensor:
    return x.index_select(0, order // top_k)


def combine_in_pytorch(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    """A batched product weighs and sums in one pass."""
    by_token = rows.index_select(0, positions.flatten()).unflatten(0, weights.shape)
    return torch.bmm(weights.to(rows.dtype)[:, None], by_token).squeeze(1)


def grouped_mm_call(layer: Layer, inputs: Inputs) -> Call:
    every_expert = torch.arange(layer.experts, dtype=torch.int32, device=inputs.x.device)
    weights = inputs.weights.to(inputs.x.dtype)  # as a router in PyTorch gives them

    def run() -> Tensor:
        ends, order = sort_in_pytorch(inputs.ids, every_expert)
        rows = permute_in_pytorch(inputs.x, order, layer.top_k)
        gate, up = torch._grouped_mm(rows, inputs.gate_up.values.mT, offs=ends).chunk(2, -1)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, inputs.down.values.mT, offs=ends)
        return combine_in_pytorch(rows, positions_in_pytorch(order), weights)

    return run
