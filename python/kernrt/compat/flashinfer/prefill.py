"""Attention with any number of queries for each request."""

import functools
from typing import Any

import torch
from torch import Tensor

from kernrt.compat.flashinfer._arguments import expect_one_of, refuse_given, refuse_variant, unsupported
from kernrt.compat.flashinfer._batch import Batch
from kernrt.compat.flashinfer._options import Heads, dtypes_of, in_base_two, scoring_of
from kernrt.compat.flashinfer._requests import paged_requests, ragged_requests
from kernrt.compat.flashinfer._single import attend
from kernrt.compat.flashinfer._wrapper import GraphWrapper

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "fmha_varlen",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]

fmha_varlen = unsupported("fmha_varlen", "Use BatchPrefillWithRaggedKVCacheWrapper")


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
) -> Any:
    """One request, `[tokens, num_qo_heads, head_dim]`, on unpaged keys. A mask replaces `causal`."""
    op = "single_prefill_with_kv_cache"
    expect_one_of(op, "backend", backend, "auto", "fa2", "fa3")
    scoring = scoring_of(
        op, causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    )
    result = attend(
        op, q, k, v, kv_layout, scoring, mask=custom_mask, packed_mask=packed_custom_mask, o_dtype=o_dtype,
        return_lse=return_lse, q_scale=scale_q, k_scale=scale_k, v_scale=scale_v,
    )  # fmt: skip
    return in_base_two(result, return_lse)


single_prefill_with_kv_cache_return_lse = functools.partial(single_prefill_with_kv_cache, return_lse=True)


class BatchPrefillWithPagedKVCacheWrapper(GraphWrapper):
    """A batch of prompts or chunks on a paged cache: `plan` once a step, and `run` once a layer."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
    ) -> None:
        op = type(self).__name__
        refuse_variant(op, jit_args)
        expect_one_of(op, "backend", backend, "auto", "fa2", "fa3")
        buffers = {
            "qo_indptr_buf": qo_indptr_buf,
            "paged_kv_indptr_buf": paged_kv_indptr_buf,
            "paged_kv_indices_buf": paged_kv_indices_buf,
            "paged_kv_last_page_len_buf": paged_kv_last_page_len_buf,
        }
        self._batch = Batch(
            op, float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None, custom_mask_buf
        )

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
    ) -> None:
        """Schedule a step. A mask holds each request's `[queries, keys]` in turn, and replaces `causal`."""
        op = self._op("plan")
        _refuse_items(op, prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len, max_item_len_ptr)
        pages = {
            "paged_kv_indptr": paged_kv_indptr,
            "paged_kv_indices": paged_kv_indices,
            "paged_kv_last_page_len": paged_kv_last_page_len,
        }
        self._batch.plan(
            op,
            paged_requests(op, page_size, qo_indptr, **pages),
            Heads(
                num_qo_heads,
                num_kv_heads,
                head_dim_qk,
                head_dim_vo,
                *dtypes_of(op, q_data_type, kv_data_type),
            ),
            scoring_of(
                op, causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
            ),
            non_blocking,
            custom_mask,
            packed_custom_mask,
        )

    def run(
        self,
        q: Tensor,
        paged_kv_cache: Tensor | tuple[Tensor, Tensor],
        *args: Any,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Return the output for `q`, `[tokens, num_qo_heads, head_dim]`, or it and the base-2 log-sum-exp."""
        op = self._op("run")
        refuse_variant(op, args=args)
        result = self._batch.run_paged(
            op, q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, out=out, lse=lse, return_lse=return_lse
        )
        return in_base_two(result, return_lse)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Tensor | tuple[Tensor, Tensor],
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """Deprecated. `run`, with these options in place of the plan's, defaults included."""
        op = self._op("forward")
        self._batch.scoring = scoring_of(
            op, causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale)

    def forward_return_lse(
        self,
        q: Tensor,
        paged_kv_cache: Tensor | tuple[Tensor, Tensor],
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """Deprecated. `forward`, with the base-2 log-sum-exp."""
        op = self._op("forward_return_lse")
        self._batch.scoring = scoring_of(
            op, causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=True)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)


class BatchPrefillWithRaggedKVCacheWrapper(GraphWrapper):
    """The same on unpaged keys, one request's after another's."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
    ) -> None:
        op = type(self).__name__
        refuse_variant(op, jit_args)
        expect_one_of(op, "backend", backend, "auto", "fa2", "fa3", "cutlass")
        buffers = {"qo_indptr_buf": qo_indptr_buf, "kv_indptr_buf": kv_indptr_buf}
        self._batch = Batch(
            op, float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None, custom_mask_buf
        )

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
    ) -> None:
        """Schedule a step. A mask holds each request's `[queries, keys]` in turn, and replaces `causal`."""
        op = self._op("plan")
        _refuse_items(op, prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len, max_item_len_ptr)
        self._batch.plan(
            op,
            ragged_requests(op, qo_indptr, kv_indptr),
            Heads(
                num_qo_heads,
                num_kv_heads,
                head_dim_qk,
                head_dim_vo,
                *dtypes_of(op, q_data_type, kv_data_type),
            ),
            scoring_of(
                op, causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
            ),
            non_blocking,
            custom_mask,
            packed_custom_mask,
        )

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Return the output for `q`, `[tokens, num_qo_heads, head_dim]`, or it and the base-2 log-sum-exp."""
        op = self._op("run")
        refuse_variant(op, args=args)
        result = self._batch.run_ragged(op, q, k, v, out=out, lse=lse, return_lse=return_lse)
        return in_base_two(result, return_lse)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """Deprecated. `run`, with these options in place of the plan's, defaults included."""
        op = self._op("forward")
        self._batch.scoring = scoring_of(
            op, causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        return self.run(q, k, v)

    def forward_return_lse(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """Deprecated. `forward`, with the base-2 log-sum-exp."""
        op = self._op("forward_return_lse")
        self._batch.scoring = scoring_of(
            op, causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        return self.run(q, k, v, return_lse=True)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)


def _refuse_items(
    op: str, prefix_lens: Tensor | None, positions: Tensor | None, width: int, longest: Tensor | None
) -> None:
    refuse_given(
        op,
        "Give multi-item scoring as a custom_mask",
        prefix_len_ptr=prefix_lens,
        token_pos_in_items_ptr=positions,
        token_pos_in_items_len=width or None,
        max_item_len_ptr=longest,
    )
