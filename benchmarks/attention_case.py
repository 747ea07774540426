"""One row of an attention table: kernrt and the peers on one shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.attention import Shape, kernrt_calls, make_attention, make_inputs
from benchmarks.attention_peers import PEERS
from benchmarks.attention_reference import checker
from benchmarks.harness import KERNRT, Result, check_and_time


@dataclass(frozen=True)
class AttentionCase:
    name: str
    shape: Shape
    portable: bool = False  # keeps Hopper on the kernel that other GPUs run

    @property
    def floor_us(self) -> float:
        return self.shape.floor_us

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        inputs = make_inputs(self.shape)
        check = partial(check_and_time, error_of=checker(inputs), tolerance=self.shape.tolerance)
        attention = make_attention(self.shape, portable=int(self.portable))
        results = {KERNRT: check(lambda: kernrt_calls(attention, inputs))}
        for name in peers:
            if PEERS[name].has_shape(self.shape):
                results[name] = check(partial(PEERS[name].make_calls, inputs))
        return results
