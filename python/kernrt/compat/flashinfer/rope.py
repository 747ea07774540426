"""Rotary position embedding. Each function returns rotated copies, and its `_inplace` twin returns nothing.

`q` and `k` are `[tokens, heads, dim]`. With `indptr`, token `t` of request `b` is at `offsets[b] + t`.
"""

import math

from torch import Tensor

import kernrt
from kernrt.compat.flashinfer._arguments import expect_indices
from kernrt.compat.flashinfer.page import get_batch_indices_positions

__all__ = [
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
]


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    kernrt.rope(
        q, k, pos_ids, rotary_dim=rotary_dim, interleave=interleave, rope_scale=rope_scale, theta=rope_theta
    )


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    q, k = q.clone(), k.clone()
    options = rotary_dim, interleave, rope_scale, rope_theta
    apply_rope_pos_ids_inplace(q, k, pos_ids, *options)
    return q, k


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    options = rotary_dim, interleave, rope_scale, rope_theta
    apply_rope_pos_ids_inplace(q, k, _positions("apply_rope_inplace", q, indptr, offsets), *options)


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    options = rotary_dim, interleave, rope_scale, rope_theta
    return apply_rope_pos_ids(q, k, _positions("apply_rope", q, indptr, offsets), *options)


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    kernrt.rope(
        q,
        k,
        pos_ids,
        rotary_dim=rotary_dim,
        interleave=interleave,
        rope_scale=rope_scale,
        theta=rope_theta,
        original_context=int(old_context_len),
        low_freq_factor=low_freq_factor,
        high_freq_factor=high_freq_factor,
    )


def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    q, k = q.clone(), k.clone()
    options = (
        rotary_dim,
        interleave,
        rope_scale,
        rope_theta,
        low_freq_factor,
        high_freq_factor,
        old_context_len,
    )
    apply_llama31_rope_pos_ids_inplace(q, k, pos_ids, *options)
    return q, k


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    options = (
        rotary_dim,
        interleave,
        rope_scale,
        rope_theta,
        low_freq_factor,
        high_freq_factor,
        old_context_len,
    )
    apply_llama31_rope_pos_ids_inplace(
        q, k, _positions("apply_llama31_rope_inplace", q, indptr, offsets), *options
    )


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    options = (
        rotary_dim,
        interleave,
        rope_scale,
        rope_theta,
        low_freq_factor,
        high_freq_factor,
        old_context_len,
    )
    return apply_llama31_rope_pos_ids(q, k, _positions("apply_llama31_rope", q, indptr, offsets), *options)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    """`query` and `key` are `[tokens, heads * head_size]`. A row of the table is cosines and then sines."""
    q, k = _by_head("query", query, head_size), _by_head("key", key, head_size)
    kernrt.rope(q, k, positions, cos_sin=cos_sin_cache, interleave=not is_neox)


def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> tuple[Tensor, Tensor]:
    query, key = query.clone(), key.clone()
    apply_rope_with_cos_sin_cache_inplace(positions, query, key, head_size, cos_sin_cache, is_neox)
    return query, key


def _positions(op: str, q: Tensor, indptr: Tensor, offsets: Tensor) -> Tensor:
    expect_indices(op, "offsets", offsets)
    expect_indices(op, "indptr", indptr, len(offsets) + 1)
    return get_batch_indices_positions(indptr, offsets + indptr.diff(), len(q))[1]


def _by_head(name: str, x: Tensor, head_size: int) -> Tensor:
    width = math.prod(x.shape[1:])
    if head_size < 1 or width % head_size:
        raise ValueError(
            f"apply_rope_with_cos_sin_cache: {name} has {width} channels, "
            f"expected a multiple of head_size = {head_size}"
        )
    return x.view(len(x), width // head_size, head_size)
