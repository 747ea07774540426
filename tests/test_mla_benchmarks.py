from dataclasses import replace

import pytest

pytest.importorskip("torch")

from benchmarks import mla, timing
from benchmarks.attention import E4M3
from benchmarks.harness import TOLERANCE
from benchmarks.suites.mla import SHAPES


def test_floors():
    names = ["mla h16 b64 kv4096", "mla h128 b64 kv4096", "mla h128 b1 kv8192", "mla h128 b64 q2 kv4096"]
    assert [round(SHAPES[name].floor_us, 1) for name in names] == [97.7, 102.7, 3.1, 182.5]


@pytest.mark.parametrize(
    "options", [{}, {"qo_len": 2, "page_size": 1}, {"kv_dtype": E4M3}, {"batch_invariant": True}], ids=str
)
def test_kernrt_passes_the_check_and_another_scale_fails_it(monkeypatch, options):
    monkeypatch.setattr(timing, "MAX_INPUT_SETS", 1)
    shape = mla.uniform(5, 3, 150, **options)
    inputs, handle = mla.make_inputs(shape, "cpu"), mla.make_mla(shape)
    right, wrong = (mla.kernrt_calls(each, inputs)[0]() for each in (handle, replace(handle, sm_scale=0.07)))
    error_of = mla.checker(inputs)
    assert error_of(right) < TOLERANCE < error_of(wrong)
