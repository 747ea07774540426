"""The examples of attention variants as cases, with the same mathematics in PyTorch.

That serves both as the reference and as FlexAttention's `score_mod` and `mask_mod`.
"""

import math
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import kernrt
from benchmarks.attention import Inputs, Shape, kernrt_calls, make_attention, make_inputs
from benchmarks.attention_reference import checker
from benchmarks.harness import KERNRT, RandomTensors, Result, Tensor, check_and_time
from benchmarks.timing import Call

FLEX, BUILT_IN = "FlexAttention", "Built in"
EXAMPLES = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "variants.py"))
PATTERN_BLOCK = 128


@dataclass(frozen=True)
class Change:
    """`score` takes a score and then what `sees` does: the request, the head, and the two positions."""

    variant: kernrt.AttentionVariant
    extras: dict[str, Any]
    score: Callable[..., Tensor] | None = None
    sees: Callable[..., Tensor] | None = None
    built_in: dict[str, Any] = field(default_factory=dict)  # the options that do the same

    def weigh(self, scores: Tensor, request: int, queries: Tensor) -> Tensor:
        heads, keys = (torch.arange(size, device=scores.device) for size in scores.shape[::2])
        place = request, heads[:, None, None], queries[:, None], keys
        hidden = scores.isneginf() | (~self.sees(*place) if self.sees else False)
        scores = self.score(scores, *place) if self.score else scores
        if not self.variant.softmax:
            return scores.masked_fill(hidden, 0)
        return scores.masked_fill(hidden, -torch.inf).softmax(-1)


def soft_cap(_: Shape, __: RandomTensors, cap: float = 50.0) -> Change:
    return Change(
        EXAMPLES["SOFT_CAP"],
        {"cap": cap},
        lambda score, *_: cap * torch.tanh(score / cap),
        built_in={"soft_cap": cap},
    )


def sigmoid(shape: Shape, _: RandomTensors) -> Change:
    bias = -math.log(max(shape.kv_lens))
    return Change(EXAMPLES["SIGMOID"], {"bias": bias}, lambda score, *_: torch.sigmoid(score + bias))


def relative_bias(shape: Shape, random: RandomTensors, reach: int = 128) -> Change:
    bias = random.normal(shape.num_qo_heads, 2 * reach + 1, dtype=torch.float32)

    def score(score: Tensor, _: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + bias[head, (key - query + reach).clamp(0, 2 * reach)]

    return Change(EXAMPLES["RELATIVE_BIAS"], {"bias": bias}, score)


def _runs(random: RandomTensors, length: int, count: int) -> tuple[Tensor, Tensor]:
    """Cuts at random places. For each position: the number of its run, and where that begins and ends."""
    cuts = (1 + random.permutation(length - 1)[: count - 1]).sort().values
    edges = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), length)])
    runs = torch.bucketize(torch.arange(length, device=cuts.device), cuts, right=True, out_int32=True)
    return runs, torch.stack([edges[runs], edges[runs + 1]], 1)


def documents(shape: Shape, random: RandomTensors, count: int) -> Change:
    """For one request with a query for each key."""
    runs, bounds = _runs(random, shape.kv_lens[0], count)
    return Change(
        EXAMPLES["DOCUMENT_MASK"], {"bounds": bounds}, sees=lambda _, __, query, key: runs[query] == runs[key]
    )


def items(shape: Shape, random: RandomTensors, count: int) -> Change:
    """The same. A quarter of it is the prompt."""
    prompt = shape.kv_lens[0] // 4
    starts = _runs(random, shape.kv_lens[0], count)[1][:, 0].contiguous()
    return Change(
        EXAMPLES["MULTI_ITEM"],
        {"prompt_lens": starts.new_full((1,), prompt), "item_starts": starts},
        sees=lambda _, __, query, key: (key < prompt) | (key >= starts[query]),
    )


def _with_pattern(inputs: Inputs, change: Change) -> Inputs:
    """Of the blocks in which some query of the one causal request sees some key."""
    assert change.sees is not None
    keys = torch.arange(inputs.shape.kv_lens[0], device=inputs.kv_lens.device)
    seen = change.sees(0, 0, keys[:, None], keys) & (keys <= keys[:, None])
    blocks = seen.unflatten(1, (-1, PATTERN_BLOCK)).any(2).unflatten(0, (-1, PATTERN_BLOCK)).any(1)
    return replace(inputs, shape=replace(inputs.shape, block=(PATTERN_BLOCK, PATTERN_BLOCK)), blocks=[blocks])


def variant_calls(inputs: Inputs, change: Change) -> list[Call]:
    if change.variant.mask:
        inputs = _with_pattern(inputs, change)
    attention = replace(make_attention(inputs.shape), variant=change.variant)
    return kernrt_calls(attention, replace(inputs, run_options={"extras": change.extras}))


def flex_calls(inputs: Inputs, change: Change) -> list[Call]:
    """On keys that are not paged, with a block mask that is made beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    shape = inputs.shape
    batch, qo_len, kv_len = len(shape.kv_lens), shape.qo_lens[0], shape.kv_lens[0]

    def score_mod(score: Tensor, request: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        assert change.score is not None
        return change.score(score, request, head, row + (kv_len - qo_len), key)

    def mask_mod(request: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if change.sees is None:
            return key <= query
        seen = change.sees(request, head, query, key)
        return seen & (key <= query) if shape.causal else seen

    is_masked = not shape.is_decode and (shape.causal or change.sees)
    mask = (
        create_block_mask(mask_mod, None, None, qo_len, kv_len, inputs.kv_lens.device) if is_masked else None
    )
    torch.compiler.reset()
    attend = torch.compile(flex_attention, dynamic=False)

    def run(*arrays: Tensor) -> Tensor:
        options = {"score_mod": score_mod if change.score else None, "block_mask": mask, "enable_gqa": True}
        return attend(*arrays, **options).transpose(1, 2)

    def by_head(tokens: Tensor) -> Tensor:
        return tokens.unflatten(0, (batch, -1)).transpose(1, 2).contiguous()

    return [
        partial(run, by_head(q), by_head(inputs.packed(k)), by_head(inputs.packed(v)))
        for q, k, v in inputs.layers
    ]


@dataclass(frozen=True)
class VariantCase:
    name: str
    shape: Shape
    make_change: Callable[[Shape, RandomTensors], Change]

    @property
    def floor_us(self) -> float | None:
        masks = self.make_change(self.shape, RandomTensors("cpu")).sees
        return None if masks else self.shape.floor_us

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        inputs, change = make_inputs(self.shape), self.make_change(self.shape, RandomTensors("cuda"))
        check = partial(check_and_time, error_of=checker(inputs, change.weigh))
        results = {KERNRT: check(partial(variant_calls, inputs, change))}
        if change.built_in and BUILT_IN in peers:
            attention = make_attention(replace(self.shape, **change.built_in))
            results[BUILT_IN] = check(partial(kernrt_calls, attention, inputs))
        if not change.built_in and change.variant.softmax and FLEX in peers:
            results[FLEX] = check(partial(flex_calls, inputs, change))
        return results
