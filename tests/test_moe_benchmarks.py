"""The checks and floors of the suite `moe`, on the CPU."""

import math
from dataclasses import replace

import pytest

pytest.importorskip("torch")

from benchmarks.harness import KERNRT
from benchmarks.moe import Layer, LayerCase
from benchmarks.suites import moe

WHOLE = Layer("bf16", 6, 6, 2, 256, 128)
LAYERS = [WHOLE, replace(WHOLE, form="fp8 block"), replace(WHOLE, form="fp8 block", local_experts=2)]


@pytest.fixture(autouse=True)
def two_input_sets(monkeypatch):
    monkeypatch.setattr("benchmarks.timing.MAX_INPUT_SETS", 2)


@pytest.mark.parametrize(
    "case", [LayerCase(WHOLE, 1), *(LayerCase(layer, 37) for layer in LAYERS)], ids=lambda case: case.name
)
def test_layers_pass_the_check_on_their_own_inputs_alone(case):
    inputs = case.make_inputs("cpu")
    error_of = case.checker(inputs[0])
    for contender in case.contenders:
        own, misrouted = case.make_calls(contender, [inputs[0], replace(inputs[0], ids=inputs[1].ids)])
        assert error_of(own()) < case.tolerance < error_of(misrouted())


def test_an_unwritten_token_fails_the_check_though_it_is_not_compared():
    case = LayerCase(WHOLE, 100)
    inputs = case.make_inputs("cpu")
    out = case.make_calls(KERNRT, inputs)[0]()
    out[1] = math.nan
    assert case.checker(inputs[0])(out) == math.inf


@pytest.mark.parametrize("step", moe.STEPS)
def test_steps_pass_the_check_on_their_own_inputs_alone(step):
    case = step(19)
    calls, error_of = case.make_calls(KERNRT, "cpu"), case.checker("cpu")
    assert error_of(calls[0]()) <= case.tolerance < error_of(calls[1]())


def test_floors():
    """One token touches 8 experts, and 4,096 touch all."""
    cases = (
        LayerCase(moe.QWEN, 1),
        LayerCase(moe.QWEN, 4096),
        LayerCase(moe.DEEPSEEK, 4096),
        moe.combine(4096),
    )
    assert [case.floor_us for case in cases] == pytest.approx([24.25, 388, 453, 48.5], rel=5e-3)
    touched = 1 - (1 - 8 / 128) ** 16
    assert LayerCase(moe.QWEN, 16).floor_us == pytest.approx(388 * touched, rel=0.05)
