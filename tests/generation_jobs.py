"""Runs the examples' engine. It does not import `transformers`, which each of torchrun's ranks would load."""

import numpy as np

from serving.checkpoint import Checkpoint
from serving.engine import Engine
from serving.frameworks import open_framework
from serving.model import Sampling
from serving.scheduler import Scheduler, fit_limits, make_requests

NEW_TOKENS = 12
TINY_VOCABULARY = 96
TINY_CONTEXT = 128
TINY_PROMPTS = [
    " ".join(f"w{(7 * i + length) % TINY_VOCABULARY}" for i in range(length)) for length in (5, 70, 1, 19)
]


class Job:
    """An engine and its requests, with limits so small that prompts are chunked and pages reused."""

    def __init__(
        self,
        backend,
        model,
        prompts,
        dtype=None,
        seed=0,
        token_budget=24,
        quantize=None,
        framework=None,
        **sampling,
    ):
        checkpoint = Checkpoint(str(model))
        prompt_ids = [checkpoint.encode(prompt) for prompt in prompts]
        self.requests = make_requests(prompt_ids, NEW_TOKENS, checkpoint.config.context, seed)
        limits = fit_limits(self.requests, max_batch=3, token_budget=token_budget, cache_pages=8)
        framework = framework or open_framework(backend.framework, device_of(backend), dtype)
        self.backend = backend
        self.scheduler = Scheduler(self.requests, limits, checkpoint.eos_ids)
        self.engine = Engine(framework, checkpoint, limits, Sampling(**sampling), quantize)

    def completions(self):
        self.engine.warm_up()
        self.engine.serve(self.scheduler)
        return [request.completion for request in self.requests]

    def logits_along(self, completions):
        """The logits behind each token of these completions, which take the place of those sampled."""
        texts = {
            each: each.prompt + completion
            for each, completion in zip(self.requests, completions, strict=True)
        }
        rows = {request: [] for request in self.requests}
        self.engine.warm_up()
        while chunks := self.scheduler.next_step():
            logits = self.backend.float64(self.engine.run(chunks)[1])
            for (request, _, end), row in zip(chunks, logits, strict=False):
                if end >= request.prompt_len:
                    rows[request].append(row)
            self.scheduler.finish_step(chunks, [texts[request][end] for request, _, end in chunks])
        return np.concatenate(list(rows.values()))


def device_of(backend):
    return "cuda" if backend.on_gpu else "cpu"
