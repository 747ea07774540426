"""A layer's paged KV cache."""

from typing import NamedTuple

import numpy as np

from serving.frameworks import Array, Framework


class Cache(NamedTuple):
    """One layer's keys and values, each [pages, page_size, kv_heads, head_dim]."""

    k: Array
    v: Array


def empty_cache(framework: Framework, shape: tuple[int, ...], axis: int) -> Cache:
    """`shape` is that of one rank's share, and `axis` is the one that the ranks divide."""
    return framework.sharded(
        lambda device, _: Cache(*(device.array(np.zeros(shape, device.dtype)) for _ in Cache._fields)), axis
    )
