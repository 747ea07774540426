"""Attention over shared prefixes, and merging the results of separate keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import kernrt
from kernrt.compat.flashinfer._arguments import FP8_DTYPES, dtype_of, expect_tensor, refuse, refuse_given
from kernrt.compat.flashinfer._batch import Batch
from kernrt.compat.flashinfer._options import LOG2_E, Heads, Scoring, dtypes_of, in_base_two, scoring_of
from kernrt.compat.flashinfer._requests import paged_requests
from kernrt.compat.flashinfer._single import attend
from kernrt.compat.flashinfer._wrapper import Wrapper

__all__ = [
    "BatchDecodeWithSharedPrefixPagedKVCacheWrapper",
    "BatchPrefillWithSharedPrefixPagedKVCacheWrapper",
    "MultiLevelCascadeAttentionWrapper",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
]


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> Any:
    """Merge two outputs, `[tokens, heads, dim]`, by their base-2 log-sum-exps, `[tokens, heads]`."""
    return in_base_two(kernrt.merge_states(v_a, _natural(s_a), v_b, _natural(s_b)), True)


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """The same, into `v` and `s`. A token whose `mask` is false stays as it is."""
    if mask is None:
        _, lse = kernrt.merge_states(v, _natural(s), v_other, _natural(s_other), out=v)
        torch.mul(lse, LOG2_E, out=s)
        return
    expect_tensor("merge_state_in_place", "mask", mask, 1)
    if len(mask) != len(v):
        raise ValueError(f"merge_state_in_place: mask has {len(mask)} elements, expected {len(v)}")
    out, lse = merge_state(v, s, v_other, s_other)
    v.copy_(torch.where(mask.bool()[:, None, None], out, v))
    s.copy_(torch.where(mask.bool()[:, None], lse, s))


def merge_states(v: Tensor, s: Tensor) -> Any:
    """Merge `[tokens, states, heads, dim]` by `[tokens, states, heads]`."""
    return in_base_two(kernrt.merge_states(v, _natural(s), axis=1), True)


class MultiLevelCascadeAttentionWrapper:
    """Each level groups the same queries in its own way, and gives each group some pages of one cache."""

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        op = type(self).__name__
        if num_levels < 1:
            raise ValueError(f"{op}: num_levels is {num_levels}, expected 1 or more")
        buffers: Sequence[Any] = [None] * num_levels
        if use_cuda_graph:
            buffers = _by_level(
                op,
                num_levels,
                qo_indptr_buf_arr=qo_indptr_buf_arr,
                paged_kv_indptr_buf_arr=paged_kv_indptr_buf_arr,
                paged_kv_indices_buf_arr=paged_kv_indices_buf_arr,
                paged_kv_last_page_len_buf_arr=paged_kv_last_page_len_buf_arr,
            )
        self._levels = [Batch(op, float_workspace_buffer, kv_layout, each) for each in buffers]

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._levels[0].schedule.is_fixed

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor]
    ) -> None:
        """Nothing to do: scratch comes from PyTorch's allocator."""

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
    ) -> None:
        """Schedule a step. `causal` applies to the last level, which holds the new tokens."""
        op = f"{type(self).__name__}.plan"
        scoring = scoring_of(
            op, causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        if len(self._levels) > 1:
            # FlashInfer counts positions within each level, which is no model's attention.
            hint = "Give kernrt.Attention whole requests, with prefix_lens"
            if pos_encoding_mode != "NONE":
                refuse(op, f"pos_encoding_mode {pos_encoding_mode!r} over several levels", hint)
            if window_left >= 0:
                refuse(op, "window_left over several levels", hint)
        heads = Heads(num_qo_heads, num_kv_heads, head_dim, None, *dtypes_of(op, q_data_type, None))
        given = _by_level(
            op,
            len(self._levels),
            qo_indptr_arr=qo_indptr_arr,
            paged_kv_indptr_arr=paged_kv_indptr_arr,
            paged_kv_indices_arr=paged_kv_indices_arr,
            paged_kv_last_page_len=paged_kv_last_page_len,
        )
        steps = [paged_requests(op, page_size, each.pop("qo_indptr_arr"), **each) for each in given]
        if len(set(tokens := [requests.tokens for requests in steps])) > 1:
            raise ValueError(f"{op}: qo_indptr_arr ends at {tokens}, expected the same at every level")
        for level, requests in zip(self._levels, steps, strict=True):
            level.schedule.check_fits(op, requests)
        for level, requests in zip(self._levels, steps, strict=True):
            level.plan(op, requests, heads, scoring._replace(causal=causal and level is self._levels[-1]))

    def run(self, q: Tensor, paged_kv_cache: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        """Return the output over the keys of all levels."""
        op = f"{type(self).__name__}.run"
        return _merged([level.run_paged(op, q, paged_kv_cache, return_lse=True) for level in self._levels])

    begin_forward = plan
    forward = run


class _SharedPrefixWrapper(Wrapper):
    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        self._batch = Batch(type(self).__name__, float_workspace_buffer, kv_layout)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Any, scoring: Scoring) -> Tensor:
        op, self._batch.scoring = self._op("forward"), scoring
        own = self._batch.run_paged(op, q, cache, return_lse=True)
        shared = attend(op, q, k, v, self._batch.kv_layout, scoring._replace(causal=False), return_lse=True)
        return _merged([own, shared])


class BatchDecodeWithSharedPrefixPagedKVCacheWrapper(_SharedPrefixWrapper):
    """Decodes that all see one unpaged prefix, and then pages of their own."""

    def begin_forward(
        self,
        unique_kv_indptr: Tensor,
        unique_kv_indices: Tensor,
        unique_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        data_type: str | torch.dtype = "float16",
    ) -> None:
        """Schedule a step. The queries have `data_type` too, or float16 if that is FP8."""
        op = self._op("begin_forward")
        kv_dtype = dtype_of(op, "data_type", data_type)
        dtype = torch.float16 if kv_dtype in FP8_DTYPES else kv_dtype
        pages = {
            "unique_kv_indptr": unique_kv_indptr,
            "unique_kv_indices": unique_kv_indices,
            "unique_kv_last_page_len": unique_kv_last_page_len,
        }
        heads = Heads(num_qo_heads, num_kv_heads, head_dim, None, dtype, kv_dtype)
        self._batch.plan(op, paged_requests(op, page_size, None, **pages), heads, Scoring())

    def forward(
        self, q: Tensor, k_shared: Tensor, v_shared: Tensor, unique_kv_cache: Tensor | tuple[Tensor, Tensor]
    ) -> Tensor:
        """Return the output over the prefix and each request's own keys."""
        return self._attend(q, k_shared, v_shared, unique_kv_cache, Scoring())


class BatchPrefillWithSharedPrefixPagedKVCacheWrapper(_SharedPrefixWrapper):
    """The same for prompts, in float16."""

    def begin_forward(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
    ) -> None:
        """Schedule a step."""
        op = self._op("begin_forward")
        pages = {
            "paged_kv_indptr": paged_kv_indptr,
            "paged_kv_indices": paged_kv_indices,
            "paged_kv_last_page_len": paged_kv_last_page_len,
        }
        heads = Heads(num_qo_heads, num_kv_heads, head_dim, None, torch.float16, torch.float16)
        self._batch.plan(op, paged_requests(op, page_size, qo_indptr, **pages), heads, Scoring())

    def forward(
        self,
        q: Tensor,
        k_shared: Tensor,
        v_shared: Tensor,
        unique_kv_cache: Tensor | tuple[Tensor, Tensor],
        causal: bool = False,
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        """Return the output over the prefix and each request's own keys."""
        refuse_given(
            self._op("forward"), "This wrapper never rotates", rope_scale=rope_scale, rope_theta=rope_theta
        )
        return self._attend(q, k_shared, v_shared, unique_kv_cache, Scoring(causal=causal, sm_scale=sm_scale))


def _natural(lse: Tensor) -> Tensor:
    return lse.float() / LOG2_E


def _merged(states: list[tuple[Tensor, Tensor]]) -> Tensor:
    (out, lse), *others = states
    for other in others:
        kernrt.merge_states(out, lse, *other, out=out, lse=lse)
    return out


def _by_level(op: str, levels: int, **lists: Any) -> list[dict[str, Any]]:
    for name, tensors in lists.items():
        if (count := 0 if tensors is None else len(tensors)) != levels:
            raise ValueError(f"{op}: {name} has {count} tensors, expected num_levels = {levels}")
    return [{name: tensors[level] for name, tensors in lists.items()} for level in range(levels)]
