"""Quantisation of bf16 rows, and each fusion beside its parts. Named by rows x width, and by the scales."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import kernrt
from benchmarks import timing
from benchmarks.harness import (
    BF16_BYTES,
    KERNRT,
    RandomTensors,
    Result,
    Suite,
    Tensor,
    check_and_time,
    relative_error,
)
from benchmarks.peers import import_flashinfer
from benchmarks.suites import rows as row_cases
from benchmarks.suites.rows import EPS, RowCase
from benchmarks.timing import Call

PARTS = "kernrt's parts"
E4M3 = torch.float8_e4m3fn
GROUP_SIZE = 128
GIVEN_SCALE = 0.1
SCALINGS: dict[str, dict[str, Any]] = {
    "row": {},
    "group": {"group_size": GROUP_SIZE},
    "tensor": {"per_tensor": True},
    "given": {"scale": GIVEN_SCALE},
}
# The most that rounding to e4m3 costs.
TOLERANCE = 2**-4


@dataclass(frozen=True)
class QuantizeCase:
    """Quantises what `first` computes. A contender takes the arguments of `first`, and then the outputs."""

    name: str
    first: RowCase
    shape: tuple[int, int]
    scaling: str
    contenders: Mapping[str, Callable[..., Any]]
    dtype: Any = E4M3

    @property
    def floor_us(self) -> float:
        """A byte in place of each bf16 result. Scales are left out. One for the tensor takes two reads."""
        reads = self.first.values_read * (2 if self.scaling == "tensor" else 1)
        return timing.floor_us(
            (reads + self.first.values_written) * BF16_BYTES - self.shape[0] * self.shape[1]
        )

    def make_calls(self, contender: str, device: str = "cuda") -> list[Call]:
        random = RandomTensors(device)
        count = timing.input_set_count(self.first.values_read * BF16_BYTES)
        return [
            partial(self.contenders[contender], *self.first.make_arguments(random), **self._outputs(device))
            for _ in range(count)
        ]

    def checker(self, device: str = "cuda") -> Callable[[Any], float]:
        expected = self.first.reference(*self.first.make_arguments(RandomTensors(device)))[0]

        def error_of(returned: Any) -> float:
            quantised, scales = returned[:2]
            if self.scaling == "group":
                scales = scales.repeat_interleave(GROUP_SIZE, dim=-1)[:, : self.shape[1]]
            return relative_error(quantised.float() * scales, expected)

        return error_of

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        error_of = self.checker()
        names = [name for name in (KERNRT, *peers) if name in self.contenders]
        return {name: check_and_time(partial(self.make_calls, name), error_of, TOLERANCE) for name in names}

    def _outputs(self, device: str) -> dict[str, Any]:
        rows, width = self.shape
        outputs = {"dtype": self.dtype, "out": torch.empty(self.shape, dtype=self.dtype, device=device)}
        if self.scaling == "given":
            return outputs | {"scale": torch.full((1,), GIVEN_SCALE, device=device)}
        shape = {"row": (rows, 1), "group": (rows, -(-width // GROUP_SIZE)), "tensor": ()}[self.scaling]
        return outputs | SCALINGS[self.scaling] | {"out_scales": torch.empty(shape, device=device)}


def quantize(rows: int, width: int, scaling: str, dtype: Any = E4M3) -> QuantizeCase:
    def pytorch(x: Tensor, scale: Tensor | None = None, **_: Any) -> tuple[Tensor, Tensor]:
        groups = x.view({"tensor": (1, 1, -1), "group": (rows, -1, GROUP_SIZE)}.get(scaling, (rows, 1, -1)))
        if scale is None:
            scale = groups.abs().amax(-1, keepdim=True).float() / torch.finfo(E4M3).max
        return (groups / scale).to(E4M3).view(rows, width), scale.squeeze(-1)

    unchanged = RowCase(
        name="",
        values_read=rows * width,
        values_written=rows * width,
        make_arguments=lambda random: (random.normal(rows, width),),
        reference=lambda x: [x.float()],
        contenders={},
    )
    contenders: dict[str, Callable[..., Any]] = {
        KERNRT: kernrt.quantize,
        **({"PyTorch": pytorch} if dtype == E4M3 else {}),
    }
    name = f"quantize {rows}x{width} {scaling}" + (" int8" if dtype == torch.int8 else "")
    return QuantizeCase(name, unchanged, (rows, width), scaling, contenders, dtype)


def in_two_steps(first: RowCase) -> Callable[..., Any]:
    def parts(*arguments: Tensor, **outputs: Any) -> Any:
        returned = first.contenders[KERNRT](*arguments)
        return kernrt.quantize(returned[0] if isinstance(returned, tuple) else returned, **outputs)

    return parts


def rmsnorm_and_quantize(rows: int, width: int, scaling: str) -> QuantizeCase:
    def flashinfer(x: Tensor, weight: Tensor, _: Tensor, dtype: Any, out: Tensor, scale: Tensor) -> Any:
        import_flashinfer().norm.rmsnorm_quant(out, x, weight, scale, EPS)
        return out, scale

    first = row_cases.rmsnorm(rows, width)
    contenders: dict[str, Callable[..., Any]] = {
        KERNRT: lambda x, weight, _, **outputs: kernrt.rmsnorm_and_quantize(x, weight, eps=EPS, **outputs),
        PARTS: in_two_steps(first),
        **({"FlashInfer": flashinfer} if scaling == "given" else {}),
    }
    return QuantizeCase(
        f"rmsnorm_and_quantize {rows}x{width} {scaling}", first, (rows, width), scaling, contenders
    )


def add_rmsnorm_and_quantize(rows: int, width: int, scaling: str) -> QuantizeCase:
    def flashinfer(
        x: Tensor, residual: Tensor, weight: Tensor, dtype: Any, out: Tensor, scale: Tensor
    ) -> Any:
        import_flashinfer().norm.fused_add_rmsnorm_quant(out, x, residual, weight, scale, EPS)
        return out, scale

    first = row_cases.add_rmsnorm(rows, width)
    contenders: dict[str, Callable[..., Any]] = {
        KERNRT: partial(kernrt.add_rmsnorm_and_quantize, eps=EPS),
        PARTS: in_two_steps(first),
        **({"FlashInfer": flashinfer} if scaling == "given" else {}),
    }
    name = f"add_rmsnorm_and_quantize {rows}x{width} {scaling}"
    return QuantizeCase(name, first, (rows, width), scaling, contenders)


def gate_and_quantize(rows: int, width: int, scaling: str, activation: str = "silu") -> QuantizeCase:
    first = {"silu": row_cases.silu_and_mul, "gelu": row_cases.gelu_and_mul}[activation](rows, width)
    contenders: dict[str, Callable[..., Any]] = {
        KERNRT: lambda x, _, **outputs: kernrt.gate_and_quantize(x, activation=activation, **outputs),
        PARTS: in_two_steps(first),
    }
    name = f"gate_and_quantize {rows}x{width} {activation} {scaling}"
    return QuantizeCase(name, first, (rows, width), scaling, contenders)


BATCHES = (64, 8192)
SUITE = Suite(
    [
        *(quantize(rows, 4096, scaling) for scaling in SCALINGS for rows in BATCHES),
        quantize(8192, 4096, "row", torch.int8),
        *(
            case(rows, width, scaling)
            for case, width in [
                (rmsnorm_and_quantize, 4096),
                (add_rmsnorm_and_quantize, 4096),
                (gate_and_quantize, 14336),
            ]
            for scaling in ("row", "group", "given")
            for rows in BATCHES
        ),
        *(add_rmsnorm_and_quantize(rows, 7168, "group") for rows in BATCHES),
        *(gate_and_quantize(rows, 14336, "row", "gelu") for rows in BATCHES),
    ],
    peers=[PARTS, "FlashInfer", "PyTorch"],
)
