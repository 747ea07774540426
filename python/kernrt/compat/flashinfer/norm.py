"""RMS norms. Gemma's multiply by `1 + weight`, and the fused ones update `input` and `residual`."""

from torch import Tensor

import kernrt

__all__ = ["fused_add_rmsnorm", "gemma_fused_add_rmsnorm", "gemma_rmsnorm", "rmsnorm"]


def rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool = False
) -> Tensor:
    return kernrt.rmsnorm(input, weight, eps, out=out)


def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool = False
) -> Tensor:
    return kernrt.rmsnorm(input, weight, eps, weight_offset=1.0, out=out)


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool = False
) -> None:
    kernrt.add_rmsnorm(input, residual, weight, eps)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool = False
) -> None:
    kernrt.add_rmsnorm(input, residual, weight, eps, weight_offset=1.0)
