"""The ops that treat each row alone, in bf16. Named by rows x width."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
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
from benchmarks.timing import Call

EPS = 1e-6
THETA = 1e4
QO_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128


@dataclass(frozen=True)
class RowCase:
    """The reference and the contenders all take the arguments of one input set."""

    name: str
    values_read: int
    values_written: int
    make_arguments: Callable[[RandomTensors], tuple[Tensor, ...]]
    reference: Callable[..., Sequence[Tensor]]
    contenders: Mapping[str, Callable[..., Any]]

    @property
    def floor_us(self) -> float:
        return timing.floor_us((self.values_read + self.values_written) * BF16_BYTES)

    def make_calls(self, contender: str, device: str = "cuda") -> list[Call]:
        """On inputs of their own, since some ops change theirs."""
        random = RandomTensors(device)
        count = timing.input_set_count(self.values_read * BF16_BYTES)
        return [partial(self.contenders[contender], *self.make_arguments(random)) for _ in range(count)]

    def checker(self, device: str = "cuda") -> Callable[[Any], float]:
        expected = self.reference(*self.make_arguments(RandomTensors(device)))

        def error_of(returned: Any) -> float:
            outputs = returned if isinstance(returned, tuple) else [returned]
            return max(relative_error(*pair) for pair in zip(outputs, expected, strict=True))

        return error_of

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        error_of = self.checker()
        names = [name for name in (KERNRT, *peers) if name in self.contenders]
        return {name: check_and_time(partial(self.make_calls, name), error_of) for name in names}


def normalised(x: Tensor, weight: Tensor) -> Tensor:
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight.float()


def rmsnorm(rows: int, width: int) -> RowCase:
    return RowCase(
        name=f"rmsnorm {rows}x{width}",
        values_read=rows * width,
        values_written=rows * width,
        make_arguments=lambda random: (
            random.normal(rows, width),
            random.normal(width),
            random.normal(rows, width),
        ),
        reference=lambda x, weight, _: [normalised(x, weight)],
        contenders={
            KERNRT: lambda x, weight, out: kernrt.rmsnorm(x, weight, EPS, out=out),
            "FlashInfer": lambda x, weight, out: import_flashinfer().rmsnorm(x, weight, EPS, out=out),
            "PyTorch": lambda x, weight, _: torch.nn.functional.rms_norm(x, (width,), weight, EPS),
        },
    )


def add_rmsnorm(rows: int, width: int) -> RowCase:
    def reference(x: Tensor, residual: Tensor, weight: Tensor) -> list[Tensor]:
        total = x.float() + residual.float()
        return [normalised(total, weight), total]

    def flashinfer(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        import_flashinfer().fused_add_rmsnorm(x, residual, weight, EPS)
        return x, residual

    return RowCase(
        name=f"add_rmsnorm {rows}x{width}",
        values_read=2 * rows * width,
        values_written=2 * rows * width,
        make_arguments=lambda random: (
            random.normal(rows, width),
            random.normal(rows, width),
            random.normal(width),
        ),
        reference=reference,
        contenders={KERNRT: partial(kernrt.add_rmsnorm, eps=EPS), "FlashInfer": flashinfer},
    )


def rmsnorm_over_heads(rows: int) -> RowCase:
    """The query heads of a fused QKV."""

    def make_arguments(random: RandomTensors) -> tuple[Tensor, ...]:
        qkv = random.normal(rows, QO_HEADS + 2 * KV_HEADS, HEAD_DIM)
        return qkv[:, :QO_HEADS], random.normal(HEAD_DIM), random.normal(rows, QO_HEADS, HEAD_DIM)

    name = f"rmsnorm {rows}x{QO_HEADS}x{HEAD_DIM} of QKV"
    return replace(rmsnorm(rows * QO_HEADS, HEAD_DIM), name=name, make_arguments=make_arguments)


def layernorm(rows: int, width: int, weight_dtype: Any = torch.bfloat16) -> RowCase:
    def pytorch(x: Tensor, weight: Tensor, bias: Tensor, _: Tensor | None = None) -> Tensor:
        return torch.nn.functional.layer_norm(x, (width,), weight, bias, EPS)

    def flashinfer(x: Tensor, weight: Tensor, bias: Tensor, _: Tensor) -> Tensor:
        return import_flashinfer().norm.layernorm(x, weight, bias, EPS)

    is_mixed = weight_dtype == torch.float32
    return RowCase(
        name=f"layernorm {rows}x{width}" + " fp32 weights" * is_mixed,
        values_read=rows * width,
        values_written=rows * width,
        make_arguments=lambda random: (
            random.normal(rows, width),
            random.normal(width, dtype=weight_dtype),
            random.normal(width, dtype=weight_dtype),
            random.normal(rows, width),
        ),
        reference=lambda x, weight, bias, _: [pytorch(x.float(), weight.float(), bias.float())],
        contenders={
            KERNRT: lambda x, weight, bias, out: kernrt.layernorm(x, weight, bias, EPS, out=out),
            **({"FlashInfer": flashinfer} if is_mixed else {"PyTorch": pytorch}),
        },
    )


def gated(
    name: str, rows: int, width: int, op: Callable[..., Tensor], pytorch: Callable[[Tensor], Tensor]
) -> RowCase:
    return RowCase(
        name=f"{name} {rows}x{width}",
        values_read=2 * rows * width,
        values_written=rows * width,
        make_arguments=lambda random: (random.normal(rows, 2 * width), random.normal(rows, width)),
        reference=lambda x, _: [pytorch(x.float())],
        contenders={KERNRT: lambda x, out: op(x, out=out), "PyTorch": lambda x, _: pytorch(x)},
    )


def gelu_and_mul(rows: int, width: int, approximate: str = "none") -> RowCase:
    return gated(
        "gelu_and_mul" + " tanh" * (approximate == "tanh"),
        rows,
        width,
        partial(kernrt.gelu_and_mul, approximate=approximate),
        lambda x: torch.nn.functional.gelu(x[:, :width], approximate=approximate) * x[:, width:],
    )


def clamped_swiglu(rows: int, width: int) -> RowCase:
    def pytorch(x: Tensor) -> Tensor:
        gate, up = x[:, 0::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
        return (up + 1) * gate * torch.sigmoid(1.702 * gate)

    return gated(
        "clamped_swiglu interleaved", rows, width, partial(kernrt.clamped_swiglu, interleave=True), pytorch
    )


def silu_and_mul(rows: int, width: int) -> RowCase:
    return RowCase(
        name=f"silu_and_mul {rows}x{width}",
        values_read=2 * rows * width,
        values_written=rows * width,
        make_arguments=lambda random: (random.normal(rows, 2 * width), random.normal(rows, width)),
        reference=lambda x, _: [torch.nn.functional.silu(x[:, :width].float()) * x[:, width:].float()],
        contenders={
            KERNRT: lambda x, out: kernrt.silu_and_mul(x, out=out),
            "FlashInfer": lambda x, out: import_flashinfer().silu_and_mul(x, out=out),
        },
    )


def rope(rows: int) -> RowCase:
    def make_arguments(random: RandomTensors) -> tuple[Tensor, ...]:
        q, k = (random.normal(rows, heads, HEAD_DIM) for heads in (QO_HEADS, KV_HEADS))
        return q, k, random.permutation(rows)

    def rotated(x: Tensor, positions: Tensor) -> Tensor:
        frequencies = THETA ** (-torch.arange(0, HEAD_DIM, 2, device=x.device) / HEAD_DIM)
        angles = positions[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        first, second = x.float().chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def flashinfer(q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        import_flashinfer().apply_rope_pos_ids_inplace(q, k, positions, rope_theta=THETA)
        return q, k

    values = rows * (QO_HEADS + KV_HEADS) * HEAD_DIM
    return RowCase(
        name=f"rope {rows}x({QO_HEADS}+{KV_HEADS})x{HEAD_DIM}",
        values_read=values,
        values_written=values,
        make_arguments=make_arguments,
        reference=lambda q, k, positions: [rotated(q, positions), rotated(k, positions)],
        contenders={
            KERNRT: partial(kernrt.rope, theta=THETA),
            "FlashInfer": flashinfer,
        },
    )


SUITE = Suite(
    [
        rmsnorm(1, 4096),
        rmsnorm(64, 4096),
        rmsnorm(16384, 4096),
        rmsnorm(8192, 8192),
        rmsnorm(262144, 128),
        rmsnorm_over_heads(64),
        rmsnorm_over_heads(8192),
        add_rmsnorm(64, 4096),
        add_rmsnorm(16384, 4096),
        layernorm(64, 4096),
        layernorm(16384, 4096),
        layernorm(16384, 4096, torch.float32),
        gelu_and_mul(64, 14336),
        gelu_and_mul(8192, 14336),
        gelu_and_mul(8192, 14336, "tanh"),
        clamped_swiglu(64, 2880),
        clamped_swiglu(32768, 2880),
        silu_and_mul(64, 14336),
        silu_and_mul(8192, 14336),
        rope(64),
        rope(8192),
    ],
    peers=["FlashInfer", "PyTorch"],
)
