"""The grammar mask over bf16 logits, and the packing of flags. An error is the share of wrong elements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import kernrt
from benchmarks import timing
from benchmarks.harness import BF16_BYTES, KERNRT, RandomTensors, Result, Suite, Tensor, check_and_time
from benchmarks.timing import Call

VOCABULARY = 128_256
SECTOR_BYTES = 32  # the least that the GPU's memory reads or writes


@dataclass(frozen=True)
class BitsCase:
    """`reference` and the contenders take the arguments of one input set."""

    name: str
    input_bytes: int
    bytes_moved: float
    make_arguments: Callable[[RandomTensors], tuple[Tensor, ...]]
    reference: Callable[..., Tensor]
    contenders: Mapping[str, Callable[..., Tensor]]

    @property
    def floor_us(self) -> float:
        return timing.floor_us(self.bytes_moved)

    def make_calls(self, contender: str, device: str = "cuda") -> list[Call]:
        random, count = RandomTensors(device), timing.input_set_count(self.input_bytes)
        return [partial(self.contenders[contender], *self.make_arguments(random)) for _ in range(count)]

    def checker(self, device: str = "cuda") -> Callable[[Tensor], float]:
        expected = self.reference(*self.make_arguments(RandomTensors(device)))
        return lambda returned: float((returned[: len(expected)] != expected).float().mean())

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        error_of = self.checker()
        names = [name for name in (KERNRT, *peers) if name in self.contenders]
        return {name: check_and_time(partial(self.make_calls, name), error_of, tolerance=0) for name in names}


def packed_in_pytorch(flags: Tensor) -> Tensor:
    """Little-endian, along a last axis of whole bytes."""
    shifts = torch.arange(8, dtype=torch.uint8, device=flags.device)
    return (flags.view(torch.uint8).unflatten(-1, (-1, 8)) << shifts).sum(-1, dtype=torch.uint8)


def masked_in_pytorch(logits: Tensor, bitmask: Tensor) -> Tensor:
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    return logits.masked_fill_((bitmask[..., None] >> shifts & 1).flatten(-2) == 0, -torch.inf)


def bitmask(rows: int, allowed: float) -> BitsCase:
    """Each token is allowed with that probability."""

    def make_arguments(random: RandomTensors) -> tuple[Tensor, ...]:
        words = packed_in_pytorch(random.uniform(rows, VOCABULARY) < allowed).view(torch.int32)
        return random.normal(rows, VOCABULARY), words

    logit_bytes, tokens_in_sector = rows * VOCABULARY * BF16_BYTES, SECTOR_BYTES // BF16_BYTES
    written = 1 - allowed**tokens_in_sector
    read = written - (1 - allowed) ** tokens_in_sector
    return BitsCase(
        name=f"apply_token_bitmask b{rows} allow {allowed:.1%}",
        input_bytes=logit_bytes,
        bytes_moved=logit_bytes * (written + read) + rows * VOCABULARY / 8,
        make_arguments=make_arguments,
        reference=masked_in_pytorch,
        contenders={KERNRT: kernrt.apply_token_bitmask, "PyTorch": masked_in_pytorch},
    )


def packbits(rows: int, length: int) -> BitsCase:
    return BitsCase(
        name=f"packbits {rows}x{length}",
        input_bytes=rows * length,
        bytes_moved=rows * length * 9 / 8,
        make_arguments=lambda random: (random.uniform(rows, length) < 0.5,),
        reference=packed_in_pytorch,
        contenders={KERNRT: partial(kernrt.packbits, bitorder="little"), "PyTorch": packed_in_pytorch},
    )


def segment_packbits(segments: int, length: int) -> BitsCase:
    def make_arguments(random: RandomTensors) -> tuple[Tensor, ...]:
        indptr = torch.arange(segments + 1, dtype=torch.int32, device=random.device) * length
        return random.uniform(segments * length) < 0.5, indptr

    def reference(flags: Tensor, _: Tensor) -> Tensor:
        return packed_in_pytorch(
            torch.nn.functional.pad(flags.view(segments, length), (0, -length % 8))
        ).flatten()

    return BitsCase(
        name=f"segment_packbits {segments}x{length}",
        input_bytes=segments * length,
        bytes_moved=segments * length * 9 / 8,
        make_arguments=make_arguments,
        reference=reference,
        contenders={
            KERNRT: lambda flags, indptr: kernrt.segment_packbits(flags, indptr, bitorder="little")[0]
        },
    )


SUITE = Suite(
    [
        bitmask(1, 0.5),
        bitmask(256, 0.001),
        bitmask(256, 0.5),
        bitmask(256, 0.999),
        packbits(256, 64),
        packbits(8192, 8192),
        segment_packbits(64, 1_000_003),
    ],
    peers=["PyTorch"],
)
