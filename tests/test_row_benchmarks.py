"""That the benchmarks of the norms, gates and quantisers compute what they check."""

import pytest

torch = pytest.importorskip("torch")

from benchmarks.harness import TOLERANCE  # noqa: E402
from benchmarks.suites import quantize, rows  # noqa: E402

FUSIONS = [quantize.rmsnorm_and_quantize, quantize.add_rmsnorm_and_quantize, quantize.gate_and_quantize]
CASES = [
    rows.rmsnorm_over_heads(3),
    rows.layernorm(3, 256),
    rows.layernorm(3, 256, torch.float32),
    rows.gelu_and_mul(3, 256),
    rows.gelu_and_mul(3, 256, "tanh"),
    rows.clamped_swiglu(3, 256),
    *(quantize.quantize(3, 256, scaling) for scaling in quantize.SCALINGS),
    quantize.quantize(3, 256, "row", torch.int8),
    *(fusion(3, 256, scaling) for fusion in FUSIONS for scaling in ("row", "group", "given")),
    quantize.gate_and_quantize(3, 256, "row", "gelu"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_contenders_pass_the_check_on_their_own_inputs_alone(case):
    tolerance = quantize.TOLERANCE if isinstance(case, quantize.QuantizeCase) else TOLERANCE
    for contender in case.contenders.keys() - {"FlashInfer"}:
        calls, error_of = case.make_calls(contender, "cpu"), case.checker("cpu")
        assert error_of(calls[0]()) < tolerance < error_of(calls[1]())


def test_floors():
    # 3 and 7 bytes an element, at 3,113 GB/s.
    assert quantize.quantize(8192, 4096, "row").floor_us == pytest.approx(32.3, rel=5e-3)
    assert quantize.add_rmsnorm_and_quantize(8192, 4096, "group").floor_us == pytest.approx(75.5, rel=5e-3)
