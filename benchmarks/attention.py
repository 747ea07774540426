"""An attention case: its shape, inputs and kernrt's calls.

A sweep over handles needs only these pieces:

    inputs = make_inputs(shape)
    error_of = attention_reference.checker(inputs)
    for attention in handles:
        calls = kernrt_calls(attention, inputs)
        print(error_of(calls[0]()), gpu_time(calls))
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

import kernrt
from benchmarks import timing
from benchmarks.harness import BF16_BYTES, TOLERANCE, RandomTensors, Tensor
from benchmarks.timing import Call

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
# Attention wholly in e4m3 rounds each weight by up to this much, and a row's errors do not all agree.
E4M3_TOLERANCE = 2**-4
# Of an FP8 cache under bf16 queries. Numbers, since the peers take no others.
CACHE_SCALES = {"k_scale": 0.75, "v_scale": 1.5}


@dataclass(frozen=True)
class Shape:
    qo_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    num_qo_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 16
    causal: bool = True
    dtype: str = "bfloat16"
    kv_dtype: str | None = None
    window_left: int = -1
    soft_cap: float = 0.0
    alibi: bool = False
    rope_theta: float | None = None
    batch_invariant: bool = False
    sinks: bool = False
    # Each request's queries are a binary tree of drafts.
    tree_mask: bool = False
    # Each block row has this share of its request's block columns. For shapes that are not causal.
    block: tuple[int, int] | None = None
    block_density: float = 1.0
    # Leading keys, in whole pages, that all requests share, and whether `plan` is told of them.
    shared_keys: int = 0
    prefix_hint: bool = False

    @property
    def is_decode(self) -> bool:
        return set(self.qo_lens) == {1}

    @property
    def cache_dtype(self) -> str:
        return self.kv_dtype or self.dtype

    @property
    def tolerance(self) -> float:
        return E4M3_TOLERANCE if self.dtype == E4M3 else TOLERANCE

    @property
    def page_counts(self) -> list[int]:
        return [math.ceil(length / self.page_size) for length in self.kv_lens]

    @property
    def query_elements(self) -> int:
        return sum(self.qo_lens) * self.num_qo_heads * self.head_dim

    def first_key(self, position: int) -> int:
        return max(0, position - self.window_left) if self.window_left >= 0 else 0

    @property
    def input_bytes(self) -> int:
        """Those that must be read."""
        keys = sum(kv - self.first_key(kv - qo) for qo, kv in zip(self.qo_lens, self.kv_lens, strict=True))
        keys -= self.shared_keys * (len(self.kv_lens) - 1)
        cache_bytes = 2 * keys * self.num_kv_heads * self.head_dim * _item_bytes(self.cache_dtype)
        return self.query_elements * _item_bytes(self.dtype) + cache_bytes

    @property
    def flops(self) -> float:
        visible_pairs = sum(
            (position + 1 if self.causal else keys) - self.first_key(position)
            for queries, keys in zip(self.qo_lens, self.kv_lens, strict=True)
            for position in range(keys - queries, keys)
        )
        return 4 * visible_pairs * self.block_density * self.num_qo_heads * self.head_dim

    @property
    def floor_us(self) -> float:
        # The tensor cores are twice as fast in 8 bits.
        bf16_flops = self.flops * _item_bytes(self.dtype) / BF16_BYTES
        return timing.floor_us(self.input_bytes + self.query_elements * BF16_BYTES, bf16_flops)


def _item_bytes(dtype: str) -> int:
    return int(getattr(torch, dtype).itemsize)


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
    # Scales, sinks and the mask, as `run` takes them.
    run_options: dict[str, Any]
    # For each request, bool [block rows, block columns].
    blocks: list[Tensor]

    def packed(self, cache: Tensor) -> Tensor:
        """The requests' tokens in order, as [tokens, kv_heads, head_dim]."""
        offsets = torch.arange(self.shape.page_size, device=cache.device)
        slots = (self.page_table[:, :, None].long() * self.shape.page_size + offsets).flatten(1)
        is_token = torch.arange(slots.shape[1], device=cache.device) < self.kv_lens[:, None]
        return cache.flatten(0, 1).index_select(0, slots[is_token])

    def new_out(self) -> Tensor:
        """NaN, so that a row which is never written fails the check."""
        return torch.full_like(self.layers[0].q, torch.nan, dtype=torch.bfloat16)


def indptr_of(lengths: Iterable[int], device: Any) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def make_inputs(shape: Shape, device: str = "cuda") -> Inputs:
    """Normal values, in NHD pages that lie in random order."""
    random = RandomTensors(device)
    shared = shape.shared_keys // shape.page_size
    counts = [shared, *(count - shared for count in shape.page_counts)]
    common, *own = random.permutation(sum(counts)).split(counts)
    pages = [torch.cat([common, each]) for each in own]
    q_shape = (sum(shape.qo_lens), shape.num_qo_heads, shape.head_dim)
    cache_shape = (sum(counts), shape.page_size, shape.num_kv_heads, shape.head_dim)

    def layer() -> Layer:
        q = random.normal(*q_shape).to(getattr(torch, shape.dtype))
        return Layer(q, *(random.normal(*cache_shape).to(getattr(torch, shape.cache_dtype)) for _ in "kv"))

    return Inputs(
        shape=shape,
        layers=[layer() for _ in range(timing.input_set_count(shape.input_bytes))],
        kv_lens=torch.tensor(shape.kv_lens, dtype=torch.int32, device=device),
        qo_indptr=indptr_of(shape.qo_lens, device),
        page_table=torch.nn.utils.rnn.pad_sequence(pages, batch_first=True),
        page_ids=torch.cat(pages),
        page_indptr=indptr_of(shape.page_counts, device),
        run_options=_run_options(shape, random),
        blocks=_blocks(shape, random),
    )


def _run_options(shape: Shape, random: RandomTensors) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if shape.dtype != "bfloat16":
        heads = {"q_scale": shape.num_qo_heads, "k_scale": shape.num_kv_heads, "v_scale": shape.num_kv_heads}
        options |= {name: 0.75 + random.uniform(count) / 2 for name, count in heads.items()}
    elif shape.kv_dtype:
        options |= CACHE_SCALES
    if shape.sinks:
        # About the mass of the keys, so that a lost sink fails the check.
        options["sinks"] = math.log(max(shape.kv_lens)) + random.uniform(shape.num_qo_heads)
    if shape.tree_mask:
        # Counted from 1, the ancestors of a node are its leading bits.
        nodes = range(1, shape.qo_lens[0] + 1)
        tree = [
            [any(node >> up == other for up in nodes) or node == other for other in nodes] for node in nodes
        ]
        options["mask"] = torch.tensor(tree * len(shape.qo_lens), device=random.device)
    return options


def _blocks(shape: Shape, random: RandomTensors) -> list[Tensor]:
    if shape.block is None:
        return []
    ranks = [
        random.uniform(math.ceil(queries / shape.block[0]), math.ceil(keys / shape.block[1])).argsort(-1)
        for queries, keys in zip(shape.qo_lens, shape.kv_lens, strict=True)
    ]
    return [each < shape.block_density * each.shape[1] for each in ranks]


def make_attention(shape: Shape, **tuning: int) -> kernrt.Attention:
    return kernrt.Attention(
        num_qo_heads=shape.num_qo_heads,
        num_kv_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        dtype=shape.dtype,
        kv_dtype=shape.kv_dtype,
        causal=shape.causal,
        window_left=shape.window_left,
        soft_cap=shape.soft_cap,
        alibi=shape.alibi,
        rope_theta=shape.rope_theta,
        batch_invariant=shape.batch_invariant,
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
    device = inputs.kv_lens.device
    if shape.prefix_hint:
        lens = torch.tensor([shape.shared_keys], dtype=torch.int32, device=device)
        options.update(prefix_indptr=indptr_of([len(shape.kv_lens)], device), prefix_lens=lens)
    if shape.block:
        counts = torch.cat([blocks.sum(1) for blocks in inputs.blocks]).tolist()
        indices = torch.cat([blocks.nonzero()[:, 1] for blocks in inputs.blocks]).int()
        options.update(block=shape.block, block_indptr=indptr_of(counts, device), block_indices=indices)
    return options


def kernrt_calls(attention: kernrt.Attention, inputs: Inputs) -> list[Call]:
    """Plan once, and return each layer's `run`."""
    plan = attention.plan(inputs.kv_lens, **plan_options(inputs))
    run = partial(plan.run, **inputs.run_options)
    return [partial(run, *layer, inputs.page_table, out=inputs.new_out()) for layer in inputs.layers]
