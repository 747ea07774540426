"""A matrix product as a case: its inputs, its reference, and the calls of kernrt and of its peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import torch

import kernrt
from benchmarks import timing
from benchmarks.harness import (
    KERNRT,
    TOLERANCE,
    RandomTensors,
    Result,
    Tensor,
    check_and_time,
    relative_error,
)
from benchmarks.timing import Call
from kernrt._gemm import overridden

CUBLAS = "cuBLAS"
PYTORCH = "PyTorch"
BLOCK = 128
INT4_ZERO = 8
CHECKED_ROWS = 32
# TF32 would cost six times this.
FP32_TOLERANCE = 5e-5
# An H100 SXM's peak on the CUDA cores.
FP32_FLOPS_PER_US = 67e6


@dataclass(frozen=True)
class Format:
    """The dtype of `x`, the bits of a weight, and what a scale serves: a tensor, row, block or group."""

    dtype: Any
    bits: int
    scaling: str | None = None


FORMATS = {
    "bf16": Format(torch.bfloat16, 16),
    "fp16": Format(torch.float16, 16),
    "fp32": Format(torch.float32, 32),
    "fp8 tensor": Format(torch.float8_e4m3fn, 8, "tensor"),
    "fp8 row": Format(torch.float8_e4m3fn, 8, "row"),
    "fp8 block": Format(torch.float8_e4m3fn, 8, "block"),
    "int8": Format(torch.int8, 8, "row"),
    "w4a16": Format(torch.bfloat16, 4, "group"),
}


@dataclass(frozen=True)
class Operand:
    """`[..., rows, K]`, with 4-bit values unpacked. A scale serves `block` rows and columns."""

    values: Tensor
    scale: Tensor | None = None
    block: tuple[int, int] = (1, 1)

    def real(self, matrix: int = 0) -> Tensor:
        """One matrix, dequantised to fp32."""
        values = self.values.reshape(-1, *self.values.shape[-2:])[matrix].float()
        if self.scale is None:
            return values
        scale = self.scale.view(-1, *self.scale.shape[-2:])[matrix].float()
        scale = scale.repeat_interleave(self.block[0], 0)[: len(values), :, None]
        stored = values - INT4_ZERO if self.values.dtype == torch.uint8 else values
        return (stored.unflatten(1, (-1, self.block[1])) * scale).flatten(1)


def make_operand(
    random: RandomTensors, form: Format, shape: tuple[int, ...], is_weight: bool, transposed: bool
) -> Operand:
    *leading, rows, k = shape
    if form.bits == 4 and is_weight:
        values = torch.randint(16, shape, dtype=torch.uint8, device=random.device, generator=random.generator)
        return Operand(values, (random.uniform(*leading, rows, k // BLOCK) + 0.5).to(form.dtype), (1, BLOCK))
    if form.bits != 8:
        values = random.normal(*leading, *((k, rows) if transposed else (rows, k)), dtype=form.dtype)
        return Operand(values.mT if transposed else values)
    values = random.normal(*shape).mul_(16).clamp_(-127, 127).to(form.dtype)
    blocks = {"tensor": (rows, k), "row": (1, k), "block": (BLOCK if is_weight else 1, BLOCK)}
    block = blocks[form.scaling or ""]
    return Operand(values, random.uniform(*leading, -(-rows // block[0]), k // block[1]) + 0.5, block)


@lru_cache(maxsize=1)
def make_weights(form: Format, shape: tuple[int, ...], transposed: bool, device: str) -> list[Operand]:
    """A weight for each input set. Neighbouring cases often share them."""
    random = RandomTensors(device)
    random.generator.manual_seed(1)  # or else they would begin as x does
    count = timing.input_set_count(torch.Size(shape).numel() * form.bits // 8)
    return [make_operand(random, form, shape, True, transposed) for _ in range(count)]


@dataclass(frozen=True)
class GemmCase:
    """`m` rows of `x` by an `[n, k]` weight: in each of `batches`, or divided among `groups` of rows."""

    name: str
    form: Format
    m: int
    n: int
    k: int
    batches: int | None = None
    groups: tuple[int, ...] = ()
    x_transposed: bool = False
    weight_transposed: bool = False
    batch_invariant: bool = False
    portable: bool = False

    @property
    def floor_us(self) -> float:
        """The bytes are those of the weights that are used."""
        matrices = sum(size > 0 for size in self.groups) or self.batches or 1
        slowdown = {8: 0.5, 32: timing.FLOPS_PER_US / FP32_FLOPS_PER_US}.get(self.form.bits, 1)
        flops = 2 * (self.batches or 1) * self.m * self.n * self.k
        return timing.floor_us(matrices * self.n * self.k * self.form.bits / 8, flops * slowdown)

    @property
    def tolerance(self) -> float:
        return FP32_TOLERANCE if self.form.bits == 32 else TOLERANCE

    @property
    def contenders(self) -> dict[str, Callable[["GemmCase", Operand, Operand], Call]]:
        own = {KERNRT: kernrt_call}
        if self.groups or (self.batches and self.form.scaling):
            has_peer = self.form in (FORMATS["bf16"], FORMATS["fp8 row"])
            return own | ({PYTORCH: grouped_mm} if has_peer else {})
        if self.form.scaling is None:
            return own | {CUBLAS: matmul}
        if self.form.bits == 4:
            return own | {PYTORCH: int4pack_mm}
        if self.form.dtype == torch.int8:
            return own | {CUBLAS: int_mm}
        return own | {PYTORCH if self.form.scaling == "row" else CUBLAS: scaled_mm}

    def make_inputs(self, device: str) -> list[tuple[Operand, Operand]]:
        random = RandomTensors(device)
        batches = (self.batches,) if self.batches else ()
        matrices = (len(self.groups),) if self.groups else batches
        return [
            (make_operand(random, self.form, (*batches, self.m, self.k), False, self.x_transposed), weight)
            for weight in make_weights(self.form, (*matrices, self.n, self.k), self.weight_transposed, device)
        ]

    def make_calls(self, contender: str, inputs: Sequence[tuple[Operand, Operand]]) -> list[Call]:
        return [self.contenders[contender](self, x, weight) for x, weight in inputs]

    def new_out(self, x: Operand) -> Tensor:
        dtype = torch.bfloat16 if self.form.bits == 8 else self.form.dtype
        return torch.full((*x.values.shape[:-1], self.n), torch.nan, dtype=dtype, device=x.values.device)

    def indptr(self, x: Operand) -> Tensor:
        return torch.tensor([0, *accumulate(self.groups)], dtype=torch.int32, device=x.values.device)

    def checker(self, x: Operand, weight: Operand) -> Callable[[Any], float]:
        """Compares a sample of rows. A NaN in any other, which was not written, fails too."""
        matrix_of = [
            at for at, size in enumerate(self.groups or [self.m] * (self.batches or 1)) for _ in range(size)
        ]
        rows = sorted({at * (len(matrix_of) - 1) // (CHECKED_ROWS - 1) for at in range(CHECKED_ROWS)})
        real_x = torch.cat([x.real(batch) for batch in range(self.batches or 1)])
        expected = torch.cat(
            [
                real_x[[row for row in rows if matrix_of[row] == matrix]] @ weight.real(matrix).T
                for matrix in sorted({matrix_of[row] for row in rows})
            ]
        )

        def error_of(out: Tensor) -> float:
            if out.dtype == torch.int32:
                out = out * x.scale * _scale(weight).T
            return torch.inf if out.isnan().any() else relative_error(out.reshape(-1, self.n)[rows], expected)

        return error_of

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        inputs = self.make_inputs("cuda")
        error_of = self.checker(*inputs[0])
        return {
            name: check_and_time(partial(self.make_calls, name, inputs), error_of, self.tolerance)
            for name in (KERNRT, *peers)
            if name in self.contenders
        }


def product(form: str, m: int, n: int, k: int, note: str = "", **options: Any) -> GemmCase:
    return GemmCase(f"gemm {form} {m}x{n}x{k} {note}".strip(), FORMATS[form], m, n, k, **options)


def grouped(form: str, sizes: Sequence[int], n: int, k: int) -> GemmCase:
    rows = f"m{sizes[0]}" if len(set(sizes)) == 1 else f"ragged t{sum(sizes)}"
    name = f"grouped {form} e{len(sizes)} {rows} {n}x{k}"
    return GemmCase(name, FORMATS[form], sum(sizes), n, k, groups=tuple(sizes))


def _scale(operand: Operand) -> Tensor:
    assert operand.scale is not None
    return operand.scale


def kernrt_call(case: GemmCase, x: Operand, weight: Operand) -> Call:
    options = {"out": case.new_out(x), "batch_invariant": case.batch_invariant}
    if case.form.scaling:
        block = weight.block if case.form.scaling in ("block", "group") else None
        options |= {"x_scale": x.scale, "weight_scale": weight.scale, "block": block}
    stored = kernrt.pack_int4(weight.values) if case.form.bits == 4 else weight.values
    if case.groups:
        run = partial(kernrt.grouped_linear, x.values, stored, case.indptr(x), **options)
    elif case.form.scaling:
        run = partial(kernrt.linear, x.values, stored, **options)
    else:
        run = partial(kernrt.gemm, x.values, stored.mT, **options)
    # Without `portable`, a sweep's own overrides stay in force.
    return overridden(portable=1)(run) if case.portable else run


def matmul(case: GemmCase, x: Operand, weight: Operand) -> Call:
    return partial(torch.matmul, x.values, weight.values.mT, out=case.new_out(x))


def int_mm(case: GemmCase, x: Operand, weight: Operand) -> Call:
    """It stops at the int32 sums, and the check scales them."""
    return partial(torch._int_mm, x.values, weight.values.T)


def scaled_mm(case: GemmCase, x: Operand, weight: Operand) -> Call:
    values, x_scale, weight_scale = x.values, _scale(x), _scale(weight).T
    if case.form.scaling == "block":
        # cuBLAS takes rows in fours, and their scales with the rows as the dense axis.
        padding = (0, 0, 0, -case.m % 4)
        values = torch.nn.functional.pad(values.view(torch.uint8), padding).view(values.dtype)
        x_scale = torch.nn.functional.pad(x_scale, padding).T.contiguous().T
    elif case.form.scaling == "row":
        weight_scale = weight_scale.flatten()[None]
    arguments = values, weight.values.T, x_scale, weight_scale
    return lambda: torch._scaled_mm(*arguments, out_dtype=torch.bfloat16, use_fast_accum=False)[: case.m]


def int4pack_mm(case: GemmCase, x: Operand, weight: Operand) -> Call:
    """It computes (stored - 8) * scale + offset, from `[K / G, N, 2]` scales and offsets."""
    inner_k_tiles = 8
    pairs = weight.values[:, ::2] << 4 | weight.values[:, 1::2]
    packed = torch._convert_weight_to_int4pack(pairs.contiguous(), inner_k_tiles)
    scales = _scale(weight).T
    terms = torch.stack([scales, torch.zeros_like(scales)], dim=-1).contiguous()
    return partial(torch._weight_int4pack_mm, x.values, packed, BLOCK, terms)


def grouped_mm(case: GemmCase, x: Operand, weight: Operand) -> Call:
    """Without offsets it takes batches."""
    ends = case.indptr(x)[1:].clone() if case.groups else None
    if case.form.scaling is None:
        return partial(torch._grouped_mm, x.values, weight.values.mT, offs=ends)
    arguments = x.values, weight.values.mT, _scale(x).squeeze(-1), _scale(weight).squeeze(-1)
    return partial(
        torch._scaled_grouped_mm, *arguments, offs=ends, out_dtype=torch.bfloat16, use_fast_accum=False
    )
