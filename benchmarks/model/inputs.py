"""Random weights, caches and requests. PyTorch draws them, so that every contender gets the same."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from benchmarks.harness import RandomTensors, Tensor
from benchmarks.model.cases import PAGE_SIZE, Case, Model

Array: TypeAlias = Any
Convert: TypeAlias = Callable[[Tensor], Array]

FP8_MAX = 448
# Fixed scales, as calibration would give them: no weight is 6 deviations out, and no input beyond 32.
WEIGHT_DEVIATIONS = 6
INPUT_SCALE = 32 / FP8_MAX


class Projection(NamedTuple):
    weight: Array
    weight_scale: Array | None = None
    input_scale: Array | None = None


class Layer(NamedTuple):
    attention_norm: Array
    mlp_norm: Array
    qkv: Projection
    attention_out: Projection
    gate_up: Projection
    down: Projection


class Weights(NamedTuple):
    embedding: Array
    layers: list[Layer]
    final_norm: Array
    head: Projection


class Cache(NamedTuple):
    k: Array
    v: Array


class Batch(NamedTuple):
    token_ids: Array
    positions: Array
    slots: Array
    qo_indptr: Array
    kv_lens: Array
    page_table: Array


def make_weights(model: Model, is_fp8: bool, device: str, convert: Convert) -> Weights:
    random = RandomTensors(device)

    def norm() -> Array:
        return convert(1 + random.normal(model.hidden) / 8)

    def projection(rows: int, columns: int, is_fp8: bool) -> Projection:
        values, deviation = random.normal(rows, columns), columns**-0.5
        if not is_fp8:
            return Projection(convert(values.mul_(deviation)))
        stretch = FP8_MAX / WEIGHT_DEVIATIONS
        stored = values.mul_(stretch).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
        scales = (torch.tensor(scale, device=device) for scale in (deviation / stretch, INPUT_SCALE))
        return Projection(convert(stored), *map(convert, scales))

    def layer() -> Layer:
        projections = {name: projection(*shape, is_fp8) for name, shape in model.projections.items()}
        return Layer(norm(), norm(), **projections)

    return Weights(
        embedding=convert(random.normal(model.vocabulary, model.hidden)),
        layers=[layer() for _ in range(model.layers)],
        final_norm=norm(),
        head=projection(model.vocabulary, model.hidden, is_fp8=False),
    )


def make_requests(case: Case, device: str, convert: Convert) -> tuple[list[Cache], Batch]:
    """Their pages are in random order. A step writes the same entries each time, so it can be repeated."""
    random, model = RandomTensors(device), case.model
    pages = case.requests * case.kv_len // PAGE_SIZE
    page_table = random.permutation(pages).reshape(case.requests, -1)
    positions = torch.arange(case.kv_len - case.qo_len, case.kv_len, device=device)
    batch = Batch(
        token_ids=random.permutation(model.vocabulary)[: case.tokens],
        positions=positions.repeat(case.requests),
        slots=(page_table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE).flatten(),
        qo_indptr=torch.arange(case.requests + 1, device=device) * case.qo_len,
        kv_lens=torch.full((case.requests,), case.kv_len, device=device),
        page_table=page_table,
    )
    shape = pages, PAGE_SIZE, model.kv_heads, model.head_dim
    caches = [Cache(*(convert(random.normal(*shape)) for _ in "kv")) for _ in range(model.layers)]
    return caches, Batch(*(convert(indices.int()) for indices in batch))
