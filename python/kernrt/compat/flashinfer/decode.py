"""Attention with one query for each request."""

import functools
from typing import Any

import torch
from torch import Tensor

from kernrt.compat.flashinfer._arguments import expect_tensor, refuse_variant, unsupported
from kernrt.compat.flashinfer._batch import Batch
from kernrt.compat.flashinfer._options import Heads, dtypes_of, in_base_two, scoring_of
from kernrt.compat.flashinfer._requests import paged_requests
from kernrt.compat.flashinfer._single import attend
from kernrt.compat.flashinfer._wrapper import GraphWrapper

__all__ = [
    "BatchDecodeMlaWithPagedKVCacheWrapper",
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "single_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache",
]

BatchDecodeMlaWithPagedKVCacheWrapper = unsupported(
    "BatchDecodeMlaWithPagedKVCacheWrapper", "Rotate q_pe and k_pe, and use BatchMLAPagedAttentionWrapper"
)
trtllm_batch_decode_with_kv_cache = unsupported(
    "trtllm_batch_decode_with_kv_cache", "Use kernrt.Attention, which takes the same tables and lengths"
)


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """One query, `[num_qo_heads, head_dim]`, on unpaged keys."""
    op = "single_decode_with_kv_cache"
    expect_tensor(op, "q", q, 2)
    dtypes_of(op, q.dtype, None)
    scoring = scoring_of(
        op, False, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    )
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    result = attend(op, q[None], k, v, kv_layout, scoring, return_lse=return_lse, **scales)
    return in_base_two([each[0] for each in result], True) if return_lse else result[0]


class BatchDecodeWithPagedKVCacheWrapper(GraphWrapper):
    """A batch of decodes on a paged cache: `plan` once a step, and `run` once a layer."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        jit_args: list[Any] | None = None,
    ) -> None:
        op = type(self).__name__
        refuse_variant(op, jit_args)
        buffers = {
            "paged_kv_indptr_buffer": paged_kv_indptr_buffer,
            "paged_kv_indices_buffer": paged_kv_indices_buffer,
            "paged_kv_last_page_len_buffer": paged_kv_last_page_len_buffer,
        }
        self._batch = Batch(op, float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None)
        self._use_tensor_cores = use_tensor_cores

    @property
    def use_tensor_cores(self) -> bool:
        return self._use_tensor_cores

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: str | torch.dtype | None = "float16",
        kv_data_type: str | torch.dtype | None = None,
        data_type: str | torch.dtype | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
    ) -> None:
        """Schedule a step. `data_type` stands for each of the other two dtypes that is None."""
        op = self._op("plan")
        dtypes = dtypes_of(op, q_data_type or data_type, kv_data_type or data_type)
        self._batch.plan(
            op,
            paged_requests(op, page_size, None, indptr=indptr, indices=indices, last_page_len=last_page_len),
            Heads(num_qo_heads, num_kv_heads, head_dim, None, *dtypes),
            scoring_of(
                op, False, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
            ),
            non_blocking,
        )

    def run(
        self,
        q: Tensor,
        paged_kv_cache: Tensor | tuple[Tensor, Tensor],
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Return the output for `q`, `[batch, num_qo_heads, head_dim]`, or it and the base-2 log-sum-exp."""
        op = self._op("run")
        refuse_variant(op, args=args)
        scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
        result = self._batch.run_paged(
            op, q, paged_kv_cache, out=out, lse=lse, return_lse=return_lse, **scales
        )
        return in_base_two(result, return_lse)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Tensor | tuple[Tensor, Tensor],
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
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
            op, False, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        return self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)

    def forward_return_lse(
        self,
        q: Tensor,
        paged_kv_cache: Tensor | tuple[Tensor, Tensor],
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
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
            op, False, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        return self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=True)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The same, with `use_cuda_graph` set."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        super().__init__(
            workspace_buffer,
            kv_layout,
            True,
            use_tensor_cores,
            indptr_buffer,
            indices_buffer,
            last_page_len_buffer,
        )
