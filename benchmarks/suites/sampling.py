"""From fp32 logits to tokens, softmax included. Named by the filters and the number of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import kernrt
from benchmarks import timing
from benchmarks.harness import KERNRT, RandomTensors, Result, Suite, Tensor
from benchmarks.peers import import_flashinfer

VOCABULARY = 128256
FP32_BYTES = 4
LOGIT_SPREAD = 3.0
CERTAIN_LOGIT = 100.0


def _flashinfer(logits: Tensor) -> Tensor:
    return import_flashinfer().sampling.sampling_from_logits(logits, seed=1, offset=0)


SAMPLERS: dict[str, Callable[[Tensor], Tensor]] = {
    KERNRT: lambda logits: kernrt.sample(logits, seed=1),
    "FlashInfer": _flashinfer,
    "PyTorch": lambda logits: torch.multinomial(logits.softmax(-1), 1)[:, 0],
}


@dataclass(frozen=True)
class SamplingCase:
    rows: int

    @property
    def name(self) -> str:
        return f"sample plain logits b{self.rows}"

    @property
    def input_bytes(self) -> int:
        return self.rows * VOCABULARY * FP32_BYTES

    @property
    def floor_us(self) -> float:
        return timing.floor_us(self.input_bytes)

    def make_logits(self, random: RandomTensors) -> Tensor:
        return LOGIT_SPREAD * random.normal(self.rows, VOCABULARY, dtype=torch.float32)

    def error_of(self, sample: Callable[[Tensor], Tensor], device: str = "cuda") -> float:
        """Samplers draw differently, so each row gets one certain token. The error is the share missed."""
        random = RandomTensors(device)
        certain = random.permutation(VOCABULARY)[: self.rows].long()
        logits = self.make_logits(random).scatter_(1, certain[:, None], CERTAIN_LOGIT)
        return float((sample(logits) != certain).float().mean())

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        random = RandomTensors("cuda")
        input_sets = [self.make_logits(random) for _ in range(timing.input_set_count(self.input_bytes))]
        results = {}
        for name in (KERNRT, *peers):
            try:
                error = self.error_of(SAMPLERS[name])
                calls = [partial(SAMPLERS[name], logits) for logits in input_sets]
                results[name] = Result(timing.gpu_time(calls), error)
            except Exception as exception:
                results[name] = Result.failed(exception)
        return results


SUITE = Suite([SamplingCase(rows) for rows in (1, 64, 256)], peers=["FlashInfer", "PyTorch"])
