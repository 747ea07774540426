"""One prompt beside a batch of decodes."""

from typing import Any

import torch
from torch import Tensor

from kernrt.compat.flashinfer._arguments import refuse, refuse_given, refuse_variant
from kernrt.compat.flashinfer._batch import Batch
from kernrt.compat.flashinfer._options import Heads, dtypes_of, scoring_of
from kernrt.compat.flashinfer._requests import paged_requests
from kernrt.compat.flashinfer._single import attend
from kernrt.compat.flashinfer._wrapper import GraphWrapper

__all__ = ["PODWithPagedKVCacheWrapper"]


class PODWithPagedKVCacheWrapper(GraphWrapper):
    """The two run in turn. `kernrt.Attention` overlaps them, given both in one batch."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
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
        self._planned: dict[str, Any] = {}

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
        q_data_type: str | torch.dtype | None = "float16",
        kv_data_type: str | torch.dtype | None = None,
        data_type: str | torch.dtype | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
    ) -> None:
        """Schedule the decodes, and set their options."""
        op = self._op("plan")
        dtypes = dtypes_of(op, q_data_type or data_type, kv_data_type or data_type)
        self._batch.plan(
            op,
            paged_requests(op, page_size, None, indptr=indptr, indices=indices, last_page_len=last_page_len),
            Heads(num_qo_heads, num_kv_heads, head_dim, None, *dtypes),
            scoring_of(op, False, pos_encoding_mode, window_left, None, sm_scale, rope_scale, rope_theta),
            non_blocking,
        )
        self._planned = {
            "kv_layout_d": self._batch.kv_layout,
            "pos_encoding_mode_d": pos_encoding_mode,
            "sm_scale_d": sm_scale,
            "window_left_d": window_left,
            "rope_scale_d": rope_scale,
            "rope_theta_d": rope_theta,
        }

    def run(
        self,
        q_p: Tensor,
        k_p: Tensor,
        v_p: Tensor,
        q_d: Tensor,
        paged_kv_cache_d: Tensor | tuple[Tensor, Tensor],
        custom_mask_p: Tensor | None = None,
        packed_custom_mask_p: Tensor | None = None,
        causal_p: bool = False,
        kv_layout_p: str = "NHD",
        pos_encoding_mode_p: str = "NONE",
        sm_scale_p: float | None = None,
        window_left_p: int = -1,
        rope_scale_p: float | None = None,
        rope_theta_p: float | None = None,
        return_lse_p: bool = False,
        custom_mask_d: Tensor | None = None,
        packed_custom_mask_d: Tensor | None = None,
        causal_d: bool = False,
        kv_layout_d: str = "NHD",
        pos_encoding_mode_d: str = "NONE",
        sm_scale_d: float | None = None,
        window_left_d: int = -1,
        rope_scale_d: float | None = None,
        rope_theta_d: float | None = None,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        return_lse_d: bool = False,
        use_fp16_qk_reduction: bool = False,
        *args: Any,
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs of the prompt and of the decodes. The three scales are the decodes'."""
        op = self._op("run")
        refuse_variant(op, args=args)
        # FlashInfer takes all of these and drops them.
        refuse_given(
            op,
            "Use the prefill and decode wrappers",
            custom_mask_d=custom_mask_d,
            packed_custom_mask_d=packed_custom_mask_d,
            return_lse_p=return_lse_p or None,
            return_lse_d=return_lse_d or None,
        )
        for name, value, default in (
            ("kv_layout_d", kv_layout_d, "NHD"),
            ("pos_encoding_mode_d", pos_encoding_mode_d, "NONE"),
            ("sm_scale_d", sm_scale_d, None),
            ("window_left_d", window_left_d, -1),
            ("rope_scale_d", rope_scale_d, None),
            ("rope_theta_d", rope_theta_d, None),
        ):
            if value not in (default, self._planned.get(name, value)):
                refuse(op, f"{name} of {value!r}", f"The decodes were planned with {self._planned[name]!r}")
        scoring = scoring_of(
            op, causal_p, pos_encoding_mode_p, window_left_p, None, sm_scale_p, rope_scale_p, rope_theta_p
        )
        out_d = self._batch.run_paged(
            op, q_d, paged_kv_cache_d, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale
        )
        out_p = attend(
            op, q_p, k_p, v_p, kv_layout_p, scoring, mask=custom_mask_p, packed_mask=packed_custom_mask_p
        )
        return out_p, out_d

    begin_forward = plan
