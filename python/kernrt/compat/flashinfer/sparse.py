"""Attention under a block-sparse pattern."""

from typing import Any

import torch
from torch import Tensor

from kernrt.compat.flashinfer._arguments import dtype_of, expect_indices, expect_one_of, expect_tensor
from kernrt.compat.flashinfer._batch import Batch
from kernrt.compat.flashinfer._options import Heads, dtypes_of, in_base_two, kernel_output, scoring_of
from kernrt.compat.flashinfer._requests import lengths_of, paged_requests
from kernrt.compat.flashinfer._wrapper import Wrapper

__all__ = ["BlockSparseAttentionWrapper", "convert_bsr_mask_layout"]


def convert_bsr_mask_layout(mask: Tensor, indptr: Tensor) -> Tensor:
    """Flatten masks of blocks, `[blocks, R, C]`, so that each query's elements are together."""
    op = "convert_bsr_mask_layout"
    expect_tensor(op, "mask", mask, 3)
    counts = lengths_of(op, "indptr", indptr)
    blocks, queries, keys = mask.shape
    if blocks != (listed := int(counts.sum())):
        raise ValueError(f"{op}: mask has {blocks} blocks, expected the {listed} of indptr")
    first_queries = torch.repeat_interleave(counts)[:, None] * queries
    order = (first_queries + torch.arange(queries, device="cpu")).flatten().argsort(stable=True)
    return mask.reshape(blocks * queries, keys)[order.to(mask.device)].flatten()


class BlockSparseAttentionWrapper(Wrapper):
    """Each row of blocks is a request, whose pages are the blocks that it lists, in any order."""

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        op = type(self).__name__
        expect_one_of(op, "backend", backend, "auto", "fa2", "fa3")
        self._batch = Batch(op, float_workspace_buffer, "NHD")
        self._keys, self._block_keys = 0, 0
        self._written = self._wanted = torch.float16

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        M: int,
        N: int,
        R: int,
        C: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
        o_data_type: str | torch.dtype = "float16",
        non_blocking: bool = True,
    ) -> None:
        """Schedule `M` queries on `N` keys, in blocks of `R` by `C`. `mask` is `[blocks, R, C]`."""
        op = self._op("plan")
        if min(R, C) < 1 or min(M, N) < 0 or N % C:
            raise ValueError(
                f"{op}: M, N, R, C are {M}, {N}, {R}, {C}, expected sizes with N a multiple of C"
            )
        rows = -(-M // R)
        expect_indices(op, "indptr", indptr, rows + 1)
        expect_indices(op, "indices", indices)
        if ((indices < 0) | (indices >= N // C)).any():
            raise ValueError(f"{op}: indices has a column outside 0 to N / C - 1 = {N // C - 1}")
        if packed_mask is None and mask is not None:
            expect_tensor(op, "mask", mask, 3)
            if mask.shape[1:] != (R, C):
                raise ValueError(f"{op}: mask has shape {list(mask.shape)}, expected [blocks, {R}, {C}]")
            mask = convert_bsr_mask_layout(mask, indptr)
        dtype, kv_dtype = dtypes_of(op, q_data_type, kv_data_type, fp8_queries=True)
        wanted = dtype_of(op, "o_data_type", o_data_type)
        written = kernel_output(op, "o_data_type", dtype, wanted)
        qo_indptr = (torch.arange(rows + 1, device="cpu") * R).clamp(max=M)
        full_blocks = qo_indptr.new_full((rows,), C)
        self._batch.plan(
            op,
            paged_requests(op, C, qo_indptr, indptr=indptr, indices=indices, last_page_len=full_blocks),
            Heads(num_qo_heads, num_kv_heads, head_dim, None, dtype, kv_dtype, written),
            scoring_of(op, causal, pos_encoding_mode, -1, logits_soft_cap, sm_scale, rope_scale, rope_theta),
            non_blocking,
            mask,
            packed_mask,
        )
        self._keys, self._block_keys, self._written, self._wanted = N, C, written, wanted

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Return the output, `[M, num_qo_heads, head_dim]`, or it and the base-2 log-sum-exp."""
        op = self._op("run")
        if not self._block_keys:
            raise RuntimeError(f"{op}: nothing is planned. Call plan first")
        for name, tensor in (("k", k), ("v", v)):
            expect_tensor(op, name, tensor, 3)
            if len(tensor) != self._keys:
                raise ValueError(f"{op}: {name} has {len(tensor)} keys, expected N = {self._keys}")
        if out is None:
            out = q.new_empty(q.shape, dtype=self._wanted)
        elif (out.shape, out.dtype) != (q.shape, self._wanted):
            raise ValueError(
                f"{op}: out is {list(out.shape)} of {out.dtype}, expected {list(q.shape)} of {self._wanted}"
            )
        written = out if self._written == self._wanted else torch.empty_like(out, dtype=self._written)
        pages = self._keys // self._block_keys, self._block_keys
        result = self._batch.run_paged(
            op, q, (k.unflatten(0, pages), v.unflatten(0, pages)), q_scale=scale_q, k_scale=scale_k,
            v_scale=scale_v, out=written, lse=lse, return_lse=return_lse,
        )  # fmt: skip
        result = in_base_two(result, return_lse)
        if written is not out:
            out.copy_(written)
        return (out, result[1]) if return_lse else out

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """Deprecated. `run`, with these options in place of the plan's, defaults included."""
        op, causal = self._op("forward"), self._batch.scoring.causal
        self._batch.scoring = scoring_of(
            op, causal, pos_encoding_mode, -1, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        return self.run(q, k, v, scale_q, scale_k, scale_v)

    begin_forward = plan
