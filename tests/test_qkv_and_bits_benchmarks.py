"""The checks and floors of the suites `qkv` and `bits`, on the CPU."""

import pytest

pytest.importorskip("torch")

from benchmarks.suites import bits, qkv


@pytest.mark.parametrize("contender", qkv.CONTENDERS)
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_both_ways_pass_the_qkv_check(contender, norm, fp8):
    case = qkv.QkvCase(5, norm, fp8)
    calls, error_of = case.make_calls(contender, "cpu"), case.checker("cpu")
    assert error_of(calls[0]()) < case.tolerance < error_of(calls[1]())


@pytest.mark.parametrize(
    "case",
    [bits.bitmask(1, 0.5), bits.packbits(3, 64), bits.segment_packbits(3, 45)],
    ids=lambda case: case.name,
)
def test_kernrt_passes_the_bits_check(case):
    calls, error_of = case.make_calls("kernrt", "cpu"), case.checker("cpu")
    assert error_of(calls[0]()) == 0 < error_of(calls[1]())


def test_floors():
    cases = qkv.QkvCase(8192), qkv.QkvCase(8192, fp8=True), bits.bitmask(256, 0.5), bits.packbits(8192, 8192)
    assert [case.floor_us for case in cases] == pytest.approx([64.7, 59.3, 43.5, 24.25], rel=5e-3)
