"""Continuous batching with chunked prefill: which tokens each step computes, and in which pages they lie."""

import math
import random
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_SIZE)


@dataclass(eq=False)
class Request:
    # The prompt, and then what has been generated.
    tokens: list[int]
    prompt_len: int
    # The last token generated is never cached, so this is one less than the most tokens.
    max_kv_len: int
    seed: int
    kv_len: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_len]

    @property
    def completion(self) -> list[int]:
        return self.tokens[self.prompt_len :]


def make_requests(
    prompts: Sequence[list[int]], max_new_tokens: int, context: int, seed: int
) -> list[Request]:
    """A completion also ends where the model's context does."""
    longest = max(map(len, prompts))
    if longest > context:
        raise ValueError(f"a prompt has {longest} tokens, and the model's context holds {context}")
    seeds = random.Random(seed)
    return [
        Request(
            list(prompt), len(prompt), min(len(prompt) + max_new_tokens - 1, context), seeds.getrandbits(31)
        )
        for prompt in prompts
    ]


class Limits(NamedTuple):
    max_batch: int
    token_budget: int
    cache_pages: int
    max_kv_len: int


def fit_limits(
    requests: Sequence[Request], max_batch: int, token_budget: int, cache_pages: int | None
) -> Limits:
    """No more than these requests can use, since steps are padded to the limits."""
    max_batch = min(max_batch, token_budget, len(requests))
    lengths = sorted((request.max_kv_len for request in requests), reverse=True)
    if cache_pages is None:
        cache_pages = sum(map(pages_for, lengths[:max_batch]))
    if pages_for(lengths[0]) > cache_pages:
        raise ValueError(f"a request needs {pages_for(lengths[0])} pages, and the cache has {cache_pages}")
    token_budget = min(token_budget, sum(request.prompt_len for request in requests))
    return Limits(max_batch, token_budget, cache_pages, lengths[0])


class Chunk(NamedTuple):
    """The positions of one request that a step computes."""

    request: Request
    start: int
    end: int


class Scheduler:
    """First come, first served. A request gets all its pages as it starts, so none is ever preempted."""

    def __init__(self, requests: Sequence[Request], limits: Limits, eos_ids: Collection[int]) -> None:
        self._limits = limits
        self._eos_ids = eos_ids
        self._waiting = deque(requests)
        self._running: list[Request] = []
        self._free_pages = list(range(limits.cache_pages))

    def next_step(self) -> list[Chunk]:
        """Empty once every request has ended."""
        while self._waiting and self._has_room_for(self._waiting[0]):
            request = self._waiting.popleft()
            request.pages = [self._free_pages.pop() for _ in range(pages_for(request.max_kv_len))]
            self._running.append(request)
        # Prompts are read in order of arrival, so the decodes come first, and no prefill delays them.
        chunks, budget = [], self._limits.token_budget
        for request in self._running:
            if count := min(len(request.tokens) - request.kv_len, budget):
                chunks.append(Chunk(request, request.kv_len, request.kv_len + count))
                budget -= count
        return chunks

    def finish_step(self, chunks: Sequence[Chunk], next_tokens: Sequence[int]) -> None:
        for (request, _, end), token in zip(chunks, next_tokens, strict=True):
            request.kv_len = end
            if end < request.prompt_len:
                continue
            request.tokens.append(token)
            if token in self._eos_ids or end == request.max_kv_len:
                self._running.remove(request)
                self._free_pages += request.pages

    def _has_room_for(self, request: Request) -> bool:
        has_pages = pages_for(request.max_kv_len) <= len(self._free_pages)
        return has_pages and len(self._running) < self._limits.max_batch
