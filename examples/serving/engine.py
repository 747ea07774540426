"""Runs the scheduler's steps through the model, on one framework."""

from collections.abc import Sequence

from serving.batch import BatchShape, pack
from serving.cache import empty_cache
from serving.checkpoint import Checkpoint
from serving.frameworks import Array, Framework
from serving.model import Llama, Sampling
from serving.scheduler import PAGE_SIZE, Chunk, Limits, Scheduler
from serving.shard import config_of_one_rank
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
        config = config_of_one_rank(checkpoint.config, framework.ways)
        self.framework = framework
        self.limits = limits
        model = Llama(config, framework.dtype, sampling, framework.sum_and_add_rmsnorm)
        self.weights = load_weights(checkpoint, framework, quantization)
        cache_shape = (limits.cache_pages, PAGE_SIZE, config.num_kv_heads, config.head_dim)
        self.caches = [empty_cache(framework, cache_shape, axis=2) for _ in range(config.num_layers)]
        self.step = framework.compile(model.step)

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
        # Only now has the step ended. A failed sum gives NaN, which would be taken for an overflow.
        self.framework.check()
        if -1 in next_tokens:
            raise FloatingPointError(f"the logits are NaN; the model may overflow {self.framework.dtype}")
        return next_tokens, logits
