"""Gated activations. Each row of `input` is the gate and then what it multiplies."""

from torch import Tensor

import kernrt

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]


def silu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool = False) -> Tensor:
    return kernrt.silu_and_mul(input, out=out)


def gelu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool = False) -> Tensor:
    return kernrt.gelu_and_mul(input, out=out)


def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool = False) -> Tensor:
    return kernrt.gelu_and_mul(input, approximate="tanh", out=out)
