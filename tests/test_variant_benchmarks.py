from dataclasses import replace
from functools import partial

import pytest

pytest.importorskip("torch")

from benchmarks import timing, variants
from benchmarks.attention import kernrt_calls, make_attention, make_inputs, uniform
from benchmarks.attention_reference import checker
from benchmarks.harness import TOLERANCE, RandomTensors

CHANGES = {
    "cap": partial(variants.soft_cap, cap=2.0),
    "sigmoid": variants.sigmoid,
    "bias": variants.relative_bias,
    "documents": partial(variants.documents, count=3),
    "items": partial(variants.items, count=5),
}


@pytest.mark.parametrize("make_change", CHANGES.values(), ids=CHANGES)
def test_the_variant_passes_the_check_and_plain_attention_fails_it(monkeypatch, make_change):
    monkeypatch.setattr(timing, "MAX_INPUT_SETS", 1)
    shape = replace(uniform(1, 384, 384), num_qo_heads=4, num_kv_heads=2)
    inputs, change = make_inputs(shape, "cpu"), make_change(shape, RandomTensors("cpu"))
    error_of = checker(inputs, change.weigh)
    right, wrong = (
        variants.variant_calls(inputs, change)[0](),
        kernrt_calls(make_attention(shape), inputs)[0](),
    )
    assert error_of(right) < TOLERANCE < error_of(wrong)
