"""A step's integer inputs, packed into one array so that one copy takes them to the device."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serving.frameworks import Array
from serving.scheduler import PAGE_SIZE, Chunk, pages_for


class BatchShape(NamedTuple):
    """All that a compiled or captured step depends on."""

    requests: int
    tokens: int
    max_kv_len: int
    # Every request has one token.
    is_decode: bool


class Batch(NamedTuple):
    """Padded with requests of length 0, and with tokens whose position and slot are -1."""

    token_ids: Array
    positions: Array
    slots: Array
    qo_indptr: Array
    kv_lens: Array
    last_rows: Array
    seeds: Array
    page_table: Array


def _field_sizes(shape: BatchShape) -> Batch:
    return Batch(
        token_ids=shape.tokens,
        positions=shape.tokens,
        slots=shape.tokens,
        qo_indptr=shape.requests + 1,
        kv_lens=shape.requests,
        last_rows=shape.requests,
        seeds=shape.requests,
        page_table=shape.requests * pages_for(shape.max_kv_len),
    )


def unpack(packed: Array, shape: BatchShape) -> Batch:
    bounds = pairwise(accumulate(_field_sizes(shape), initial=0))
    batch = Batch(*(packed[start:end] for start, end in bounds))
    return batch._replace(page_table=batch.page_table.reshape(shape.requests, -1))


def pack(chunks: Sequence[Chunk], shape: BatchShape) -> NDArray[np.int32]:
    packed = np.zeros(sum(_field_sizes(shape)), np.int32)
    batch = unpack(packed, shape)
    batch.positions[:] = batch.slots[:] = -1
    row = 0
    for index, (request, start, end) in enumerate(chunks):
        positions = np.arange(start, end)
        rows = slice(row, row + end - start)
        batch.page_table[index, : len(request.pages)] = request.pages
        batch.token_ids[rows] = request.tokens[start:end]
        batch.positions[rows] = positions
        batch.slots[rows] = (
            batch.page_table[index, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        )
        batch.qo_indptr[index] = row
        batch.kv_lens[index] = end
        batch.last_rows[index] = rows.stop - 1
        batch.seeds[index] = request.seed
        row = rows.stop
    batch.qo_indptr[len(chunks) :] = row
    return packed
