"""An attention case: its shape, inputs, reference and kernrt's calls.

A sweep over handles needs only these pieces:

    inputs = make_inputs(shape)
    error_of = checker(inputs)
    for attention in handles:
        calls = kernrt_calls(attention, inputs)
        print(error_of(calls[0]()), gpu_time(calls))
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

import kernrt
from benchmarks import timing
from benchmarks.harness import BF16_BYTES, RandomTensors, Tensor, relative_error
from benchmarks.timing import Call

# Odd, so that evenly spaced rows fall at different places in their tiles.
CHECKED_ROWS_IN_REQUEST = 61


@dataclass(frozen=True)
class Shape:
    qo_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    num_qo_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 16
    causal: bool = True

    @property
    def is_decode(self) -> bool:
        return set(self.qo_lens) == {1}

    @property
    def page_counts(self) -> list[int]:
        return [math.ceil(length / self.page_size) for length in self.kv_lens]

    @property
    def query_bytes(self) -> int:
        return sum(self.qo_lens) * self.num_qo_heads * self.head_dim * BF16_BYTES

    @property
    def input_bytes(self) -> int:
        return self.query_bytes + 2 * sum(self.kv_lens) * self.num_kv_heads * self.head_dim * BF16_BYTES

    @property
    def flops(self) -> int:
        visible_pairs = sum(
            queries * keys - self.causal * queries * (queries - 1) // 2
            for queries, keys in zip(self.qo_lens, self.kv_lens, strict=True)
        )
        return 4 * visible_pairs * self.num_qo_heads * self.head_dim

    @property
    def floor_us(self) -> float:
        return timing.floor_us(self.input_bytes + self.query_bytes, self.flops)


def uniform(batch: int, qo_len: int, kv_len: int, **options: Any) -> Shape:
    return Shape((qo_len,) * batch, (kv_len,) * batch, **options)


def skewed_lengths(count: int, shortest: int, longest: int) -> tuple[int, ...]:
    """Many short requests and a few long ones."""
    return tuple(round(shortest * (longest / shortest) ** ((i / (count - 1)) ** 2)) for i in range(count))


class Layer(NamedTuple):
    """One set of inputs. As in a model, the layers share their lengths, page table and plan."""

    q: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True)
class Inputs:
    shape: Shape
    layers: list[Layer]
    kv_lens: Tensor
    qo_indptr: Tensor
    page_table: Tensor
    # The same pages in CSR form.
    page_ids: Tensor
    page_indptr: Tensor

    def packed(self, cache: Tensor) -> Tensor:
        """The requests' tokens in order, as [tokens, kv_heads, head_dim]."""
        offsets = torch.arange(self.shape.page_size, device=cache.device)
        slots = (self.page_table[:, :, None].long() * self.shape.page_size + offsets).flatten(1)
        is_token = torch.arange(slots.shape[1], device=cache.device) < self.kv_lens[:, None]
        return cache.flatten(0, 1).index_select(0, slots[is_token])

    def new_out(self) -> Tensor:
        """NaN, so that a row which is never written fails the check."""
        return torch.full_like(self.layers[0].q, torch.nan)


def indptr_of(lengths: Iterable[int], device: Any) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def make_inputs(shape: Shape, device: str = "cuda") -> Inputs:
    """Normal bf16 values, in NHD pages that lie in random order."""
    random = RandomTensors(device)
    page_counts = shape.page_counts
    page_ids = random.permutation(sum(page_counts))
    page_table = torch.nn.utils.rnn.pad_sequence(list(page_ids.split(page_counts)), batch_first=True)
    q_shape = (sum(shape.qo_lens), shape.num_qo_heads, shape.head_dim)
    cache_shape = (len(page_ids), shape.page_size, shape.num_kv_heads, shape.head_dim)
    return Inputs(
        shape=shape,
        layers=[
            Layer(random.normal(*q_shape), random.normal(*cache_shape), random.normal(*cache_shape))
            for _ in range(timing.input_set_count(shape.input_bytes))
        ],
        kv_lens=torch.tensor(shape.kv_lens, dtype=torch.int32, device=device),
        qo_indptr=indptr_of(shape.qo_lens, device),
        page_table=page_table,
        page_ids=page_ids,
        page_indptr=indptr_of(page_counts, device),
    )


def reference(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Rows from each request, its first and last among them, and their fp32 results in the first layer."""
    shape, (q, k, v) = inputs.shape, inputs.layers[0]
    keys, values = (inputs.packed(cache).split(shape.kv_lens) for cache in (k, v))
    rows, results = [], []
    for start, qo_len, key, value in zip(
        inputs.qo_indptr[:-1].tolist(), shape.qo_lens, keys, values, strict=True
    ):
        count = min(qo_len, CHECKED_ROWS_IN_REQUEST)
        chosen = torch.arange(count, device=q.device) * (qo_len - 1) // max(count - 1, 1)
        query = q[start + chosen].float().unflatten(1, (shape.num_kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", query, key.float()) / math.sqrt(shape.head_dim)
        if shape.causal:
            is_future = torch.arange(len(key), device=q.device) > chosen[:, None] + len(key) - qo_len
            scores.masked_fill_(is_future, -torch.inf)
        rows.append(start + chosen)
        results.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), value.float()).flatten(1, 2))
    return torch.cat(rows), torch.cat(results)


def checker(inputs: Inputs) -> Callable[[Tensor], float]:
    """A function that gives the error of an output for the first layer."""
    rows, expected = reference(inputs)

    def error_of(out: Tensor) -> float:
        out = out.reshape(inputs.layers[0].q.shape)
        return relative_error(out[rows], expected) if out.isfinite().all() else math.inf

    return error_of


def make_attention(shape: Shape, **tuning: int) -> kernrt.Attention:
    return kernrt.Attention(
        num_qo_heads=shape.num_qo_heads,
        num_kv_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        dtype="bfloat16",
        causal=shape.causal,
        _tuning=tuple(tuning.items()),
    )


def plan_options(inputs: Inputs) -> dict[str, Any]:
    """What `plan` takes beside the KV lengths, with every optional bound."""
    shape = inputs.shape
    options: dict[str, Any] = {"max_kv_len": max(shape.kv_lens)}
    if not shape.is_decode:
        options.update(
            qo_indptr=inputs.qo_indptr, max_tokens=sum(shape.qo_lens), max_qo_len=max(shape.qo_lens)
        )
    return options


def kernrt_calls(attention: kernrt.Attention, inputs: Inputs) -> list[Call]:
    """Plan once, and return each layer's `run`."""
    plan = attention.plan(inputs.kv_lens, **plan_options(inputs))
    return [partial(plan.run, *layer, inputs.page_table, out=inputs.new_out()) for layer in inputs.layers]
