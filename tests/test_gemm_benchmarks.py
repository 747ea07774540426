"""That the benchmarks of the matrix products compute what they check."""

import math

import pytest

torch = pytest.importorskip("torch")

from benchmarks.gemm import FORMATS, GemmCase, grouped, product  # noqa: E402
from benchmarks.harness import KERNRT  # noqa: E402
from benchmarks.suites import SUITES  # noqa: E402

SHAPE = (37, 256, 512)
CASES = [
    *(product(form, *SHAPE) for form in FORMATS),
    *(product(form, 1, *SHAPE[1:]) for form in ("fp8 tensor", "fp8 row", "fp8 block")),
    product("bf16", *SHAPE, "transposed", x_transposed=True, weight_transposed=True),
    product("bf16", *SHAPE, "portable", batch_invariant=True, portable=True),
    product("fp8 row", *SHAPE, "b3", batches=3),
    *(grouped(form, [3, 0, 40, 1], *SHAPE[1:]) for form in ("bf16", "fp8 row", "fp8 block")),
]

# Worked out apart from the harness, to three figures.
FLOORS = {
    "gemm bf16 1x4096x4096": 10.8,
    "gemm bf16 128x4096x14336": 37.7,
    "gemm bf16 4096x4096x4096": 172,
    "gemm fp8 row 16x28672x4096": 37.7,
    "gemm fp8 block 8192x8192x8192": 687,
    "gemm int8 4096x4096x4096": 85.9,
    "gemm w4a16 1x4096x4096": 2.69,
    "gemm w4a16 128x4096x14336": 18.8,
    "gemm fp32 4096": 2050,
    "grouped bf16 e8 m1024 14336x4096": 1202,
    "grouped bf16 e128 m4 1536x2048": 259,
}


@pytest.fixture(autouse=True)
def two_input_sets(monkeypatch):
    monkeypatch.setattr("benchmarks.timing.MAX_INPUT_SETS", 2)


def runs_on_the_cpu(case: GemmCase, contender: str) -> bool:
    return contender == KERNRT or case.form.scaling is None or case.form.dtype == torch.int8


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_contenders_pass_the_check_on_their_own_inputs_alone(case):
    inputs = case.make_inputs("cpu")
    error_of = case.checker(*inputs[0])
    for contender in case.contenders:
        if runs_on_the_cpu(case, contender):
            calls = case.make_calls(contender, inputs)
            assert error_of(calls[0]()) < case.tolerance < error_of(calls[1]())


def test_an_unwritten_row_fails_the_check_though_it_is_not_compared():
    case = product("bf16", 1000, 16, 32)
    inputs = case.make_inputs("cpu")
    out = case.make_calls(KERNRT, inputs)[0]()
    out[1] = math.nan
    assert case.checker(*inputs[0])(out) == math.inf


def test_floors():
    floors = {case.name: case.floor_us for case in SUITES["gemm"].cases if case.name in FLOORS}
    assert floors == pytest.approx(FLOORS, rel=5e-3)
