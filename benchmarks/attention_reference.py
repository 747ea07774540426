"""What an attention case should give, in fp32 and for some of its rows."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeAlias

import torch

from benchmarks.attention import Inputs
from benchmarks.harness import Tensor, relative_error

# Odd, so that evenly spaced rows fall at different places in their tiles.
CHECKED_ROWS_IN_REQUEST = 61

# A variant's weights [heads, queries, keys], from the scores, the request, and the positions of the queries.
Weigh: TypeAlias = Callable[[Tensor, int, Tensor], Tensor]


def _real(stored: Tensor, scale: Any) -> Tensor:
    return stored.float() * torch.as_tensor(scale, device=stored.device).reshape(-1, 1)


def _rotated(x: Tensor, positions: Tensor, theta: float) -> Tensor:
    low, high = x.chunk(2, -1)
    pairs = torch.arange(low.shape[-1], dtype=torch.float64, device=x.device)
    angles = positions[:, None, None] * theta ** (-pairs / len(pairs))
    cos, sin = angles.cos().float(), angles.sin().float()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _slopes(heads: int, device: Any) -> Tensor:
    h, n = torch.arange(heads, device=device), 1 << (heads.bit_length() - 1)
    return torch.exp2(torch.where(h < n, -8 * (h + 1), -4 * (2 * (h - n) + 1)) / n)


def _request_reference(
    inputs: Inputs, request: int, first_row: int, chosen: Tensor, weigh: Weigh | None
) -> Tensor:
    """The results of the `chosen` ones of a request's queries."""
    shape, options, (q, k, v) = inputs.shape, inputs.run_options, inputs.layers[0]
    kv_len, rows = shape.kv_lens[request], first_row + chosen
    p, j = chosen + kv_len - shape.qo_lens[request], torch.arange(kv_len, device=q.device)

    def gathered(array: Tensor, name: str, *index: Tensor) -> Tensor:
        # As bytes, since PyTorch does not index FP8 everywhere.
        return _real(array.view(torch.uint8)[index].view(array.dtype), options.get(f"{name}_scale", 1.0))

    slots = inputs.page_table[request, j // shape.page_size].long(), j % shape.page_size
    query, key, value = gathered(q, "q", rows), gathered(k, "k", *slots), gathered(v, "v", *slots)
    if shape.rope_theta:
        query, key = _rotated(query, p, shape.rope_theta), _rotated(key, j, shape.rope_theta)
    scores = torch.einsum("qhgd,khd->hgqk", query.unflatten(1, (shape.num_kv_heads, -1)), key).flatten(0, 1)
    scores /= math.sqrt(shape.head_dim)
    ahead = j - p[:, None]
    if shape.soft_cap:
        scores = shape.soft_cap * torch.tanh(scores / shape.soft_cap)
    if shape.alibi:
        scores += _slopes(shape.num_qo_heads, q.device)[:, None, None] * ahead

    hidden = (ahead > 0) & shape.causal
    if shape.window_left >= 0:
        hidden |= ahead < -shape.window_left
    if shape.tree_mask:
        hidden[:, -shape.qo_lens[0] :] |= ~options["mask"][rows]
    if shape.block:
        hidden |= ~inputs.blocks[request][chosen[:, None] // shape.block[0], j // shape.block[1]]
    lse = scores.masked_fill_(hidden, -torch.inf).logsumexp(-1, keepdim=True)
    if shape.sinks:
        lse = torch.logaddexp(lse, options["sinks"][:, None, None])
    weights = weigh(scores, request, p) if weigh else (scores - lse).exp()
    return torch.einsum("hgqk,khd->qhgd", weights.unflatten(0, (shape.num_kv_heads, -1)), value).flatten(1, 2)


def reference(inputs: Inputs, weigh: Weigh | None = None) -> tuple[Tensor, Tensor]:
    """Rows from each request, its first and last among them, and their fp32 results in the first layer."""
    rows, results = [], []
    for request, (start, end) in enumerate(pairwise(inputs.qo_indptr.tolist())):
        count = min(end - start, CHECKED_ROWS_IN_REQUEST)
        chosen = torch.arange(count, device=inputs.kv_lens.device) * (end - start - 1) // max(count - 1, 1)
        rows.append(start + chosen)
        results.append(_request_reference(inputs, request, start, chosen, weigh))
    return torch.cat(rows), torch.cat(results)


def checker(inputs: Inputs, weigh: Weigh | None = None) -> Callable[[Tensor], float]:
    """A function that gives the error of an output for the first layer."""
    rows, expected = reference(inputs, weigh)

    def error_of(out: Tensor) -> float:
        out = out.reshape(inputs.layers[0].q.shape)
        return relative_error(out[rows], expected) if out.isfinite().all() else math.inf

    return error_of
