"""A rank's share of a tensor-parallel model: consecutive heads, and consecutive channels of the MLP."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serving.config import Config


class Shard(NamedTuple):
    """Rows and columns are copied, since a view would keep the whole tensor alive."""

    rank: int
    ways: int

    def rows_of(self, tensors: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([np.split(tensor, self.ways)[self.rank] for tensor in tensors])

    def columns_of(self, weight: NDArray[Any]) -> NDArray[Any]:
        return np.split(weight, self.ways, axis=1)[self.rank].copy()

    def term_of(self, bias: NDArray[Any]) -> NDArray[Any]:
        """The ranks' outputs are summed, so only one may add it. Zeros keep their programs the same."""
        return bias if self.rank == 0 else np.zeros_like(bias)


def config_of_one_rank(config: Config, ways: int) -> Config:
    def share(count: int, what: str) -> int:
        if count % ways:
            raise ValueError(f"the model's {count} {what} cannot be divided {ways} ways")
        return count // ways

    return replace(
        config,
        num_kv_heads=share(config.num_kv_heads, "KV heads"),
        num_qo_heads=share(config.num_qo_heads, "query heads"),
        mlp_size=share(config.mlp_size, "MLP channels"),
    )
