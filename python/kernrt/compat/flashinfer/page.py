"""Writing new tokens into a paged cache."""

import torch
from torch import Tensor

import kernrt
from kernrt.compat.flashinfer._arguments import (
    expect_indices,
    expect_one_of,
    expect_tensor,
    page_axis,
    split_cache,
    unsupported,
)

__all__ = [
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "block_sparse_indices_to_vector_sparse_offsets",
    "get_batch_indices_positions",
    "get_seq_lens",
]

block_sparse_indices_to_vector_sparse_offsets = unsupported(
    "block_sparse_indices_to_vector_sparse_offsets", "The wrappers read pages of any size as they are"
)


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Return each request's number of keys."""
    out = torch.empty_like(kv_last_page_len)
    return kernrt.kv_lens_from_pages(kv_indptr, kv_last_page_len, page_size=page_size, out=out)


def get_batch_indices_positions(append_indptr: Tensor, seq_lens: Tensor, nnz: int) -> tuple[Tensor, Tensor]:
    """Return each new token's request and position, or -1 beyond the last. `seq_lens` counts the new ones."""
    expect_indices("get_batch_indices_positions", "seq_lens", seq_lens)
    # No slots are wanted, so one page of any length serves every request.
    table = seq_lens.new_zeros(len(seq_lens), 1)
    requests, positions, _ = kernrt.locate_tokens(
        seq_lens, table, page_size=2**30, qo_indptr=append_indptr, max_tokens=nnz
    )
    return requests, positions


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Tensor | tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Store each token at its position in its request's pages. Position -1 is padding."""
    op = "append_paged_kv_cache"
    expect_one_of(op, "kv_layout", kv_layout, "NHD", "HND")
    k_cache, v_cache = split_cache(op, paged_kv_cache, kv_layout)
    slots = _slots(op, batch_indices, positions, kv_indices, kv_indptr, k_cache.shape[page_axis(kv_layout)])
    kernrt.append_kv(append_key, append_value, k_cache, v_cache, slots, layout=kv_layout)


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """The same, for MLA's two caches."""
    op = "append_paged_mla_kv_cache"
    expect_tensor(op, "ckv_cache", ckv_cache, 3)
    slots = _slots(op, batch_indices, positions, kv_indices, kv_indptr, ckv_cache.shape[1])
    kernrt.append_mla(append_ckv, append_kpe, (ckv_cache, kpe_cache), slots)


def _slots(
    op: str, requests: Tensor, positions: Tensor, kv_indices: Tensor, kv_indptr: Tensor, page_size: int
) -> Tensor:
    expect_indices(op, "batch_indices", requests)
    expect_indices(op, "positions", positions, len(requests))
    expect_indices(op, "kv_indices", kv_indices)
    expect_indices(op, "kv_indptr", kv_indptr)
    # Tokens may come in any order, so each is taken as the last of a request that has all of kv_indices.
    lengths = torch.add(positions + 1, kv_indptr[requests], alpha=page_size).masked_fill_(positions < 0, 0)
    return kernrt.locate_tokens(lengths, kv_indices.expand(len(lengths), -1), page_size=page_size)[2]
