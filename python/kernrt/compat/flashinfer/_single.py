"""Attention for one request."""

from typing import Any

import torch
from torch import Tensor

import kernrt
from kernrt.compat.flashinfer._arguments import dtype_of, expect_one_of, expect_tensor, page_axis
from kernrt.compat.flashinfer._masks import flat_mask
from kernrt.compat.flashinfer._options import Scoring, dtypes_of, kernel_output


def attend(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str,
    scoring: Scoring,
    *,
    mask: Tensor | None = None,
    packed_mask: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    **scales: Any,
) -> Any:
    """The results are kernrt's, with a natural log-sum-exp."""
    expect_one_of(op, "kv_layout", kv_layout, "NHD", "HND")
    expect_tensor(op, "q", q, 3)
    expect_tensor(op, "k", k, 3)
    dtypes_of(op, q.dtype, k.dtype, fp8_queries=True)
    wanted = q.dtype if o_dtype is None else dtype_of(op, "o_dtype", o_dtype)
    shape = len(q), k.shape[page_axis(kv_layout) - 1]
    if packed_mask is None and isinstance(mask, Tensor) and mask.numel() != shape[0] * shape[1]:
        raise ValueError(f"{op}: the mask has shape {list(mask.shape)}, expected {list(shape)}")
    mask = flat_mask(op, mask, packed_mask, shape[0] * shape[1], q.device)
    if mask is not None:
        mask, scoring = mask.view(shape), scoring._replace(causal=False)
    result = kernrt.attention(
        q, k, v, layout=kv_layout, mask=mask, out_dtype=kernel_output(op, "o_dtype", q.dtype, wanted),
        return_lse=return_lse, **scoring._asdict(), **scales,
    )  # fmt: skip
    return (result[0].to(wanted), result[1]) if return_lse else result.to(wanted)
