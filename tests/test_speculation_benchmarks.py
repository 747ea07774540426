import pytest

pytest.importorskip("torch")

from benchmarks.harness import KERNRT, RandomTensors
from benchmarks.suites import speculation


@pytest.mark.parametrize(
    "make", [kind[1] for kind in speculation.KINDS], ids=[kind[0] for kind in speculation.KINDS]
)
def test_kernrt_gives_the_one_possible_result(make):
    calls, expected = make(RandomTensors("cpu"), 4)
    result = calls[KERNRT]()
    assert result.shape == expected.shape
    assert (
        speculation.share_missed(result, expected)
        == 0
        < speculation.share_missed(result.roll(1, 0), expected)
    )
