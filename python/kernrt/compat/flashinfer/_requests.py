"""The lengths of a step's requests, read on the host from FlashInfer's index tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

import kernrt
from kernrt.compat.flashinfer._arguments import expect_indices


class Requests(NamedTuple):
    # The caller's tensors by name: qo_indptr unless each request has one query, then either the indptr of
    # ragged keys, or the pages' indptr, their indices and a length for each request.
    given: dict[str, Tensor]
    qo_lens: Tensor | None
    kv_lens: Tensor
    page_size: int | None

    @property
    def tokens(self) -> int:
        return len(self.kv_lens) if self.qo_lens is None else int(self.qo_lens.sum())


def longest(lengths: Tensor | None) -> int:
    """At least 1, so that it can serve as a bound or a width."""
    return 1 if lengths is None or not len(lengths) else max(1, int(lengths.max()))


def lengths_of(
    op: str, name: str, indptr: Tensor, batch: int | None = None, from_zero: bool = True
) -> Tensor:
    expect_indices(op, name, indptr, None if batch is None else batch + 1)
    indptr = indptr.cpu()
    if not len(indptr):
        raise ValueError(f"{op}: {name} is empty, expected batch + 1 elements")
    first, lengths = int(indptr[0]), indptr.diff().long()
    if first < 0 or (from_zero and first):
        raise ValueError(f"{op}: {name} starts at {first}, expected 0")
    if len(lengths) and lengths.min() < 0:
        raise ValueError(f"{op}: {name} decreases after element {int(lengths.argmin())}")
    return lengths


def ragged_requests(op: str, qo_indptr: Tensor, kv_indptr: Tensor) -> Requests:
    qo_lens = lengths_of(op, "qo_indptr", qo_indptr)
    kv_lens = lengths_of(op, "kv_indptr", kv_indptr, len(qo_lens))
    return Requests({"qo_indptr": qo_indptr, "kv_indptr": kv_indptr}, qo_lens, kv_lens, None)


def paged_requests(
    op: str, page_size: int, qo_indptr: Tensor | None, *, whole_lengths: bool = False, **pages: Tensor
) -> Requests:
    """`pages` holds the indptr, the indices, and the last pages' lengths or else the whole ones."""
    (indptr_name, indptr), (indices_name, indices), (lengths_name, lengths) = pages.items()
    if page_size < 1:
        raise ValueError(f"{op}: page_size is {page_size}, expected 1 or more")
    qo_lens = None if qo_indptr is None else lengths_of(op, "qo_indptr", qo_indptr)
    expect_indices(op, lengths_name, lengths, None if qo_lens is None else len(qo_lens))
    expect_indices(op, indptr_name, indptr)
    expect_indices(op, indices_name, indices)
    indptr, lengths = indptr.cpu(), lengths.cpu()
    counts = lengths_of(op, indptr_name, indptr, len(lengths), from_zero=False)
    if (end := int(indptr[-1])) > len(indices):
        raise ValueError(f"{op}: {indptr_name} ends at {end}, beyond the {len(indices)} of {indices_name}")
    if not whole_lengths:
        lengths = kernrt.kv_lens_from_pages(indptr, lengths, page_size=page_size)
    elif (wrong := (lengths < 0) | (lengths > counts * page_size)).any():
        at = int(wrong.nonzero()[0])
        raise ValueError(
            f"{op}: {lengths_name}[{at}] is {int(lengths[at])}, "
            f"expected 0 to the {int(counts[at]) * page_size} that its pages hold"
        )
    given = pages if qo_indptr is None else {"qo_indptr": qo_indptr, **pages}
    return Requests(given, qo_lens, lengths.to(torch.int64, copy=True), page_size)
