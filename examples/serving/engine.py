"""Runs the scheduler's steps through the model, on one framework."""

from collections.abc import Sequence

import numpy as np

from serving.batch import BatchShape, pack
from serving.checkpoint import Checkpoint
from serving.frameworks import Array, Framework
from serving.model import Cache, Llama, Sampling
from serving.scheduler import PAGE_SIZE, Chunk, Limits, Scheduler
from serving.weights import load_weights


class Engine:
    def __init__(
        self,
        framework: Framework,
        checkpoint: Checkpoint,
        limits: Limits,
        sampling: Sampling,
        quantization: str | None = None,
    ) -> None:
        config = checkpoint.config
        self.framework = framework
        self.limits = limits
        self.step = framework.compile(Llama(config, framework.dtype, sampling).step)
        self.weights = load_weights(checkpoint, framework, quantization)
        cache_shape = (limits.cache_pages, PAGE_SIZE, config.num_kv_heads, config.head_dim)
        self.caches = [
            Cache(*(framework.array(np.zeros(cache_shape, framework.dtype)) for _ in Cache._fields))
            for _ in range(config.num_layers)
        ]

    def shape_for(self, requests: int, tokens: int) -> BatchShape:
        """Where shapes are compiled or captured there are only two: one for decodes, one for all else."""
        is_decode = tokens == requests
        if self.framework.needs_fixed_shapes:
            requests = self.limits.max_batch
            tokens = requests if is_decode else self.limits.token_budget
        return BatchShape(requests, tokens, self.limits.max_kv_len, is_decode)

    def warm_up(self) -> None:
        """Compile or capture both shapes, on batches that are all padding."""
        for tokens in (2, 1):
            self._run([], self.shape_for(1, tokens))

    def run(self, chunks: Sequence[Chunk]) -> tuple[list[int], Array]:
        """The token that follows each chunk, and the padded logits, which the next step may overwrite."""
        return self._run(
            chunks, self.shape_for(len(chunks), sum(chunk.end - chunk.start for chunk in chunks))
        )

    def serve(self, scheduler: Scheduler) -> None:
        while chunks := scheduler.next_step():
            scheduler.finish_step(chunks, self.run(chunks)[0])

    def _run(self, chunks: Sequence[Chunk], shape: BatchShape) -> tuple[list[int], Array]:
        tokens, logits, self.caches = self.step(self.weights, self.caches, pack(chunks, shape), shape)
        next_tokens: list[int] = tokens.tolist()[: len(chunks)]
        if -1 in next_tokens:
            raise FloatingPointError(f"the logits are NaN; the model may overflow {self.framework.dtype}")
        return next_tokens, logits
