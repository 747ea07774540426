"""From fp32 logits to tokens, softmax included, and the filters alone. Named by the filters and the rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

import kernrt
from benchmarks import timing
from benchmarks.harness import KERNRT, RandomTensors, Result, Suite, Tensor, check_and_time, relative_error
from benchmarks.peers import import_flashinfer

VOCABULARY = 128256
FP32_BYTES = 4
CERTAIN_LOGIT = 100.0
# The spread of the normal logits. A peaked row also has a few far above them.
SPREADS = {"logits": 3.0, "peaked": 2.0, "flat": 0.01}
PEAKS = (20.0, 19.0, 18.5, 17.0, 16.0)
FILTERS: dict[str, dict[str, Any]] = {
    "plain": {},
    "k50 p.9": {"top_k": 50, "top_p": 0.9},
    "p.9": {"top_p": 0.9},
    "min.05": {"min_p": 0.05},
}


def make_logits(random: RandomTensors, rows: int, kind: str) -> Tensor:
    logits = SPREADS[kind] * random.normal(rows, VOCABULARY, dtype=torch.float32)
    for peak in PEAKS if kind == "peaked" else ():
        logits.scatter_(1, random.permutation(VOCABULARY)[:rows, None].long(), peak)
    return logits


@cache
def _each_row(top_k: int, rows: int) -> Tensor:
    """As engines pass it. A scalar would need FlashInfer's top-k module, which is slow to build."""
    return torch.full((rows,), top_k, dtype=torch.int32, device="cuda")


def _flashinfer_sample(logits: Tensor, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    sampling, seed = import_flashinfer().sampling, {"seed": 1, "offset": 0}
    if top_k:
        return sampling.top_k_top_p_sampling_from_logits(logits, _each_row(top_k, len(logits)), top_p, **seed)
    if top_p < 1:
        return sampling.top_p_sampling_from_probs(sampling.softmax(logits), top_p, **seed)
    if min_p:
        return sampling.min_p_sampling_from_probs(sampling.softmax(logits), min_p, **seed)
    return sampling.sampling_from_logits(logits, **seed)


SAMPLERS: dict[str, Callable[..., Tensor]] = {
    KERNRT: partial(kernrt.sample, seed=1),
    "FlashInfer": _flashinfer_sample,
}


@dataclass(frozen=True)
class SamplingCase:
    rows: int
    filters: str = "plain"
    kind: str = "logits"

    @property
    def name(self) -> str:
        return f"sample {self.filters} {self.kind} b{self.rows}"

    @property
    def floor_us(self) -> float:
        return timing.floor_us(self.rows * VOCABULARY * FP32_BYTES)

    def error_of(self, sample: Callable[[Tensor], Tensor], device: str = "cuda") -> float:
        """Samplers draw differently, so each row gets one certain token. The error is the share missed."""
        random = RandomTensors(device)
        certain = random.permutation(VOCABULARY)[: self.rows].long()
        logits = make_logits(random, self.rows, self.kind).scatter_(1, certain[:, None], CERTAIN_LOGIT)
        return float((sample(logits) != certain).float().mean())

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        random, count = RandomTensors("cuda"), timing.input_set_count(self.rows * VOCABULARY * FP32_BYTES)
        input_sets = [make_logits(random, self.rows, self.kind) for _ in range(count)]

        def measure_one(name: str) -> Result:
            sample = partial(SAMPLERS[name], **FILTERS[self.filters])
            return check_and_time(
                lambda: [partial(sample, each) for each in input_sets], lambda _: self.error_of(sample)
            )

        return {name: measure_one(name) for name in (KERNRT, *peers) if name in SAMPLERS}


@dataclass(frozen=True)
class RowOp:
    contenders: Mapping[str, Callable[[Tensor], Tensor]]
    expected: Callable[[Tensor], Tensor]
    takes_probs: bool = False
    passes: int = 2


def _nucleus(probs: Tensor) -> Tensor:
    ranked, ids = probs.double().sort(stable=True, descending=True)
    kept = torch.zeros_like(ranked).scatter(1, ids, ranked * (ranked.cumsum(-1) - ranked < 0.9))
    return kept / kept.sum(-1, keepdim=True)


ROW_OPS = {
    "top_p_renorm": RowOp(
        {
            KERNRT: partial(kernrt.renormalize, top_p=0.9),
            "FlashInfer": lambda probs: import_flashinfer().sampling.top_p_renorm_probs(probs, 0.9),
        },
        _nucleus,
        takes_probs=True,
    ),
    "softmax": RowOp(
        {
            KERNRT: kernrt.softmax,
            "FlashInfer": lambda logits: import_flashinfer().sampling.softmax(logits),
            "PyTorch": lambda logits: logits.softmax(-1),
        },
        lambda logits: logits.double().softmax(-1),
    ),
    "top_k 50": RowOp(
        {KERNRT: lambda logits: kernrt.top_k(logits, 50)[0], "PyTorch": lambda logits: logits.topk(50)[0]},
        lambda logits: logits.sort(descending=True)[0][:, :50],
        passes=1,
    ),
}


@dataclass(frozen=True)
class RowOpCase:
    op: str
    rows: int
    kind: str = "logits"

    @property
    def name(self) -> str:
        return f"{self.op}{'' if self.kind == 'logits' else ' ' + self.kind} b{self.rows}"

    @property
    def floor_us(self) -> float:
        return timing.floor_us(ROW_OPS[self.op].passes * self.rows * VOCABULARY * FP32_BYTES)

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        op, random = ROW_OPS[self.op], RandomTensors("cuda")
        count = timing.input_set_count(self.rows * VOCABULARY * FP32_BYTES)
        input_sets = [make_logits(random, self.rows, self.kind) for _ in range(count)]
        if op.takes_probs:
            input_sets = [each.softmax(-1) for each in input_sets]
        error_of = partial(relative_error, expected=op.expected(input_sets[0]))

        def measure_one(name: str) -> Result:
            return check_and_time(
                lambda: [partial(op.contenders[name], each) for each in input_sets], error_of
            )

        return {name: measure_one(name) for name in (KERNRT, *peers) if name in op.contenders}


BATCHES = (1, 64, 256)
SUITE = Suite(
    [
        *(
            SamplingCase(rows, filters, kind)
            for kind in SPREADS
            for filters in FILTERS
            for rows in BATCHES
            if kind == "logits" or filters != "min.05"
        ),
        *(RowOpCase(op, rows) for op in ROW_OPS for rows in BATCHES),
        *(RowOpCase("top_p_renorm", 64, kind) for kind in ("peaked", "flat")),
    ],
    peers=["FlashInfer", "PyTorch"],
)
