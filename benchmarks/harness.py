"""What a case is, and how each contender in it is checked and then timed."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch

from benchmarks.timing import Call, gpu_time

Tensor: TypeAlias = Any

KERNRT = "kernrt"
BF16_BYTES = 2
# A few bf16 roundings. Leaving one page of 16 out of 32,768 keys costs twice this.
TOLERANCE = 1e-2


@dataclass(frozen=True)
class Result:
    """One contender on one case: its time and error, or why it has none."""

    us: float | None = None
    error: float | None = None
    failure: str | None = None
    traceback: str | None = None
    tolerance: float = TOLERANCE

    @property
    def is_right(self) -> bool:
        return self.error is not None and self.error <= self.tolerance

    @staticmethod
    def failed(exception: Exception) -> "Result":
        if isinstance(exception, ModuleNotFoundError):
            return Result(failure=f"{exception.name} is not installed")
        return Result(
            failure=f"{type(exception).__name__}: {exception}",
            traceback="".join(traceback.format_exception(exception)),
        )


class Case(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def floor_us(self) -> float | None: ...

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        """The results of kernrt, and of those of `peers` that have this case."""


@dataclass(frozen=True)
class Suite:
    cases: Sequence[Case]
    peers: Sequence[str]


def check_and_time(
    make_calls: Callable[[], Sequence[Call]], error_of: Callable[[Any], float], tolerance: float = TOLERANCE
) -> Result:
    """Check what the first call returns, then time them all. A contender's failure is its result."""
    try:
        calls = make_calls()
        error = error_of(calls[0]())
        return Result(gpu_time(calls), error, tolerance=tolerance)
    except Exception as exception:
        return Result.failed(exception)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest distance between two rows, over the length of the expected one. NaN counts as infinite."""
    errors = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


class RandomTensors:
    """The same sequence of random tensors each time, made on the device."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: Any = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self.generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device, generator=self.generator)

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(size, dtype=torch.int32, device=self.device, generator=self.generator)
