"""Matrix products: by segment, and in FP8."""

from typing import Any

import torch
from torch import Tensor

import kernrt
from kernrt.compat.flashinfer._arguments import (
    FP8_DTYPES,
    expect_indices,
    expect_one_of,
    expect_tensor,
    refuse,
    unsupported,
)

__all__ = [
    "SegmentGEMMWrapper",
    "bmm_fp8",
    "gemm_fp8_nt_blockscaled",
    "gemm_fp8_nt_groupwise",
    "group_gemm_fp8_nt_groupwise",
    "pad_indptr_to_multiple_of_4",
]

pad_indptr_to_multiple_of_4 = unsupported("pad_indptr_to_multiple_of_4", "Segments may have any length")

_BLOCK = 128
_BY_ROW, _BY_BLOCK = (1, _BLOCK, _BLOCK), (_BLOCK, _BLOCK, _BLOCK)


class SegmentGEMMWrapper:
    """Multiplies each segment of rows by a weight of its own."""

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        expect_one_of(type(self).__name__, "backend", backend, "auto", "sm80", "sm90")

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """Nothing to do: the product needs no scratch."""

    def run(
        self,
        x: Tensor,
        weights: Tensor,
        batch_size: int,
        weight_column_major: bool,
        out: Tensor | None = None,
        seg_lens: Tensor | None = None,
        seg_indptr: Tensor | None = None,
        weight_indices: Tensor | None = None,
    ) -> Tensor:
        """`x` is `[rows, K]`. `weights` is `[count, K, N]`, or `[count, N, K]` if column-major."""
        op = f"{type(self).__name__}.run"
        expect_tensor(op, "x", x, 2)
        expect_tensor(op, "weights", weights, 3)
        if not weight_column_major:
            if weights.dtype in FP8_DTYPES:
                refuse(op, "weight_column_major=False with FP8 weights")
            weights = weights.mT
        if seg_indptr is None:
            if seg_lens is None:
                raise ValueError(f"{op}: seg_lens and seg_indptr are missing, expected one of them")
            expect_indices(op, "seg_lens", seg_lens, batch_size)
            seg_indptr = torch.nn.functional.pad(seg_lens.cumsum(0), (1, 0))
        expect_indices(op, "seg_indptr", seg_indptr, batch_size + 1)
        if weight_indices is None:
            weights = weights[:batch_size]
        else:
            expect_indices(op, "weight_indices", weight_indices, batch_size)
            weight_indices = weight_indices.to(x.device)
        return kernrt.grouped_linear(
            x, weights, seg_indptr.to(x.device), weight_indices=weight_indices, out=out
        )

    forward = run


def bmm_fp8(
    A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """`A` is `[batch, M, K]`, and `B` is `[batch, K, N]` and column-major. Each has one scale."""
    expect_tensor("bmm_fp8", "A", A, 3)
    expect_tensor("bmm_fp8", "B", B, 3)
    if B.stride(1) != 1 and B.shape[1] > 1:
        raise ValueError(f"bmm_fp8: B has strides {list(B.stride())}, expected column-major matrices")
    for name, scale in (("A_scale", A_scale), ("B_scale", B_scale)):
        expect_tensor("bmm_fp8", name, scale)
        if scale.numel() != 1:
            raise ValueError(f"bmm_fp8: {name} has shape {list(scale.shape)}, expected one element")
    return kernrt.linear(
        A, B.mT, x_scale=A_scale.reshape(1), weight_scale=B_scale.reshape(1), out_dtype=dtype, out=out
    )


def gemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scale_major_mode: str = "MN",
    mma_sm: int = 1,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`a @ b.T`, scaled by block. K is the first axis of the scales, or in mode "K" the last."""
    op = "gemm_fp8_nt_groupwise"
    expect_tensor(op, "b", b, 2)
    if (granularity := tuple(scale_granularity_mnk)) not in (_BY_ROW, _BY_BLOCK):
        refuse(op, f"scale_granularity_mnk {granularity}", f"It must be {_BY_ROW} or {_BY_BLOCK}")
    scales = _block_scales(op, a, b, a_scale, b_scale, scale_major_mode, granularity[0])
    return kernrt.linear(a, b, **scales, out_dtype=out_dtype, out=out)


def gemm_fp8_nt_blockscaled(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scale_major_mode: str = "MN",
    mma_sm: int = 1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The same, where 128 rows of `a` share their scales too."""
    return gemm_fp8_nt_groupwise(a, b, a_scale, b_scale, scale_major_mode, mma_sm, _BY_BLOCK, out, out_dtype)


def group_gemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indptr: Tensor,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128),
    scale_major_mode: str = "MN",
    mma_sm: int = 1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The same for each segment of `a`. `b` and `b_scale` begin with an axis of segments."""
    op = "group_gemm_fp8_nt_groupwise"
    expect_tensor(op, "b", b, 3)
    if (granularity := tuple(scale_granularity_mnk)) != _BY_ROW:
        refuse(op, f"scale_granularity_mnk {granularity}", f"It must be {_BY_ROW}")
    scales = _block_scales(op, a, b, a_scale, b_scale, scale_major_mode, 1)
    return kernrt.grouped_linear(a, b, m_indptr, **scales, out_dtype=out_dtype, out=out)


def _block_scales(
    op: str, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, mode: str, a_rows: int
) -> dict[str, Any]:
    expect_one_of(op, "scale_major_mode", mode, "MN", "K")
    expect_tensor(op, "a", a, 2)
    # kernrt would tell the granularity from the shapes, and broadcast an axis of one.
    for name, scale, operand, rows in (("a_scale", a_scale, a, a_rows), ("b_scale", b_scale, b, _BLOCK)):
        expect_tensor(op, name, scale)
        blocks = [-(-operand.shape[-2] // rows), -(-operand.shape[-1] // _BLOCK)]
        shape = [*operand.shape[:-2], *(blocks if mode == "K" else blocks[::-1])]
        if list(scale.shape) != shape:
            raise ValueError(
                f"{op}: {name} has shape {list(scale.shape)}, expected {shape} for scale_major_mode {mode!r}"
            )
    if mode == "MN":
        a_scale, b_scale = a_scale.mT, b_scale.mT
    return {"x_scale": a_scale, "weight_scale": b_scale, "block": (_BLOCK, _BLOCK)}
