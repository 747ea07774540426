"""Causal attention over keys that are divided among ranks, in any framework.

A request's keys are dealt to the ranks a page at a time, so the shares stay even as it grows. One page on
each rank makes a stripe, and the page table, which is the same on all ranks, names stripes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import kernrt
from serving.cache import Cache
from serving.frameworks import Array
from serving.scheduler import PAGE_SIZE


class NewTokens(NamedTuple):
    """A step's inputs, the same on all ranks. Rows beyond the last request are padding."""

    q: Array
    k: Array
    v: Array
    # Over all ranks, and with the new tokens.
    kv_lens: Array
    page_table: Array
    # None if every request has one token.
    qo_indptr: Array | None


class ContextParallelAttention:
    def __init__(self, ways: int, num_qo_heads: int, num_kv_heads: int, head_dim: int, dtype: str) -> None:
        self.stripe_size = ways * PAGE_SIZE
        self._unmasked, self._causal = (
            kernrt.Attention(
                num_qo_heads=num_qo_heads,
                num_kv_heads=num_kv_heads,
                head_dim=head_dim,
                dtype=dtype,
                causal=causal,
            )
            for causal in (False, True)
        )

    def step(
        self, rank: int | Array, all_gather: Callable[[Array], Array], cache: Cache, new: NewTokens
    ) -> tuple[Array, Cache]:
        """Every rank gets the whole output. `all_gather` stacks the ranks' arrays along a new first axis."""
        cache = Cache(*kernrt.append_kv(new.k, new.v, *cache, self._own_slots(rank, new)))
        rows: dict[str, Any] = {"qo_indptr": new.qo_indptr, "max_tokens": len(new.q)}

        def attend_to_first(lengths: Array) -> tuple[Array, Array]:
            plan = self._unmasked.plan(self._own_lengths(rank, lengths), **rows)
            # A rank with none of these keys gives a log-sum-exp of -inf, which adds nothing to the merge.
            out, lse = plan.run(new.q, *cache, new.page_table, return_lse=True)
            return kernrt.merge_states(all_gather(out), all_gather(lse), axis=0)

        if new.qo_indptr is None:
            return attend_to_first(new.kv_lens)[0], cache
        # The causal mask puts the last query at the last key, which is wrong for a share of the keys. So the
        # ranks divide the earlier keys, which need no mask, and each attends to the whole chunk itself.
        chunk_lens = new.qo_indptr[1:] - new.qo_indptr[:-1]
        earlier = attend_to_first(new.kv_lens - chunk_lens)
        chunk = self._causal.plan(chunk_lens, **rows).run(new.q, new.k, new.v, return_lse=True)
        return kernrt.merge_states(*earlier, *chunk)[0], cache

    def _own_lengths(self, rank: int | Array, lengths: Array) -> Array:
        in_last_stripe = (lengths % self.stripe_size - rank * PAGE_SIZE).clip(0, PAGE_SIZE)
        return lengths // self.stripe_size * PAGE_SIZE + in_last_stripe

    def _own_slots(self, rank: int | Array, new: NewTokens) -> Array:
        """-1, which is not stored, for other ranks' tokens and for padding."""
        _, _, slots = kernrt.locate_tokens(
            new.kv_lens,
            new.page_table,
            page_size=self.stripe_size,
            qo_indptr=new.qo_indptr,
            max_tokens=len(new.q),
        )
        is_own = (slots >= 0) & (slots % self.stripe_size // PAGE_SIZE == rank)
        own_slots = slots // self.stripe_size * PAGE_SIZE + slots % PAGE_SIZE
        # The frameworks share operators, but no `where`.
        return is_own * (own_slots + 1) - 1
