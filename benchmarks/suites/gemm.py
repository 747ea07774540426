"""Matrix products, named by M x N x K. Weights are `[N, K]`, and results of 8-bit operands are bf16."""

from dataclasses import replace

from benchmarks.attention import skewed_lengths
from benchmarks.gemm import CUBLAS, PYTORCH, grouped, product
from benchmarks.harness import Suite

DECODE = (1, 4096, 4096)
WIDE = (16, 28672, 4096)
DEEP = (128, 4096, 14336)
SQUARE = (4096, 4096, 4096)
EXPERT = (1536, 2048)

# From 1 to 1,024 rows, with the large groups scattered among the small.
_SKEWED = skewed_lengths(128, 1, 1024)
RAGGED = [_SKEWED[at * 37 % len(_SKEWED)] for at in range(len(_SKEWED))]

SUITE = Suite(
    [
        *(product("bf16", *shape) for shape in (DECODE, WIDE, DEEP, SQUARE)),
        *(product("fp8 tensor", *shape) for shape in (DECODE, WIDE, SQUARE)),
        *(product("fp8 row", *shape) for shape in (DECODE, WIDE, DEEP, SQUARE)),
        *(product("fp8 block", *shape) for shape in (WIDE, DEEP, SQUARE, (8192, 8192, 8192))),
        product("int8", *SQUARE),
        *(product("w4a16", *shape) for shape in (DECODE, WIDE, DEEP, (2048, 4096, 14336))),
        replace(product("fp32", *SQUARE, weight_transposed=True), name="gemm fp32 4096"),  # row-major a and b
        product("fp32", *SQUARE, "a transposed", x_transposed=True, weight_transposed=True),
        *(product("fp32", *shape) for shape in (SQUARE, DECODE)),
        grouped("bf16", [1024] * 8, 14336, 4096),
        *(grouped("bf16", [rows] * 128, *EXPERT) for rows in (4, 256)),
        *(grouped(form, RAGGED, *EXPERT) for form in ("bf16", "fp8 row", "fp8 block")),
        product("fp16", *SQUARE),
        *(product("bf16", *shape, "b row-major", weight_transposed=True) for shape in (DECODE, SQUARE)),
        product("bf16", *SQUARE, "a transposed", x_transposed=True, weight_transposed=True),
        product("fp8 row", 512, 2048, 2048, "b16", batches=16),
        *(product("bf16", *shape, "invariant", batch_invariant=True) for shape in (DECODE, DEEP)),
    ],
    peers=[CUBLAS, PYTORCH],
)

# Llama 3 8B's: QKV, output, gate and up, down.
LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
POWERS = [2**exponent for exponent in range(14)]
AWKWARD = [3, 17, 40, 65, 100, 160, 257, 384, 700, 1500, 3000]
SWEEP = Suite(
    [product("bf16", m, n, k) for n, k in LAYERS for m in sorted(POWERS + AWKWARD)],
    peers=[CUBLAS],
)

# With the kernels that GPUs other than Hopper run.
PORTABLE = Suite(
    [
        replace(case, name=f"portable {case.name}", portable=True)
        for case in [
            *(product("bf16", *shape) for shape in (DECODE, WIDE, DEEP, SQUARE)),
            product("bf16", *SQUARE, "b row-major", weight_transposed=True),
            product("bf16", *DECODE, "invariant", batch_invariant=True),
            product("fp8 row", *DECODE),
            *(product("fp8 block", *shape) for shape in (WIDE, SQUARE)),
            product("int8", *SQUARE),
            *(product("w4a16", *shape) for shape in (DECODE, WIDE, DEEP)),
            grouped("bf16", RAGGED, *EXPERT),
        ]
    ],
    peers=[CUBLAS, PYTORCH],
)
