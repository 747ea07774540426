"""Multi-head latent attention."""

import functools
from typing import Any

import torch
from torch import Tensor

import kernrt
from kernrt.compat.flashinfer._arguments import expect_one_of, expect_tensor, refuse, refuse_given
from kernrt.compat.flashinfer._options import dtypes_of, in_base_two
from kernrt.compat.flashinfer._requests import paged_requests
from kernrt.compat.flashinfer._schedule import Schedule

__all__ = ["BatchMLAPagedAttentionWrapper"]

# FlashInfer's "cutlass" backend has no argument for it.
_CUTLASS_SM_SCALE = 192**-0.5


class BatchMLAPagedAttentionWrapper:
    """DeepSeek's attention with absorbed projections: `plan` once a step, and `run` once a layer."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        op = type(self).__name__
        expect_one_of(op, "backend", backend, "auto", "fa2", "fa3", "cutlass")
        self._plans_in_run = backend == "cutlass"
        buffers = {
            "qo_indptr": qo_indptr,
            "kv_indptr": kv_indptr,
            "kv_indices": kv_indices,
            "kv_len_arr": kv_len_arr,
        }
        is_fixed = use_cuda_graph and not self._plans_in_run
        self._schedule = Schedule(op, float_workspace_buffer, buffers if is_fixed else None)
        self._mla: kernrt.MLA | None = None

    @property
    def device(self) -> torch.device:
        return self._schedule.device

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype,
        use_profiler: bool = False,
    ) -> None:
        """Schedule a step. `kv_len_arr` counts each request's keys, not those of its last page."""
        op = f"{type(self).__name__}.plan"
        if self._plans_in_run:
            refuse(op, "backend 'cutlass'", "It has no plan: give run kv_len and page_table")
        refuse_given(op, use_profiler=use_profiler or None)
        for name, size, only in (("head_dim_ckv", head_dim_ckv, 512), ("head_dim_kpe", head_dim_kpe, 64)):
            if size != only:
                refuse(op, f"{name} of {size}", f"It must be {only}")
        mla = _mla_for(num_heads, *dtypes_of(op, q_data_type, kv_data_type), sm_scale, causal)
        pages = {"kv_indptr": kv_indptr, "kv_indices": kv_indices, "kv_len_arr": kv_len_arr}
        requests = paged_requests(op, page_size, qo_indptr, whole_lengths=True, **pages)
        # Without this promise, a graph of decodes would get the tiles of prefill.
        decodes = requests.qo_lens is None or bool((requests.qo_lens == 1).all())
        self._schedule.update(op, requests, mla, True, max_qo_len=1 if decodes else None)
        self._mla = mla

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
    ) -> Any:
        """Return the output, `[tokens, num_heads, 512]`, or it and the base-2 log-sum-exp."""
        op, schedule = f"{type(self).__name__}.run", self._schedule
        refuse_given(op, profiler_buffer=profiler_buffer)
        expect_tensor(op, "q_nope", q_nope, 3)
        expect_tensor(op, "ckv_cache", ckv_cache, 3)
        if self._plans_in_run:
            expect_tensor(op, "kv_len", kv_len, 1)
            expect_tensor(op, "page_table", page_table, 2)
            mla = _mla_for(q_nope.shape[1], q_nope.dtype, ckv_cache.dtype, _CUTLASS_SM_SCALE, False)
            plan, page_indptr = mla.plan(kv_len), None
        else:
            refuse_given(op, "It belongs to backend 'cutlass'", kv_len=kv_len, page_table=page_table)
            if self._mla is None:
                raise RuntimeError(f"{op}: nothing is planned. Call plan first")
            schedule.check_run(op, q_nope, ckv_cache.shape[1])
            plan, page_table, page_indptr = (
                schedule.plan_for(self._mla),
                schedule.page_table,
                schedule.page_indptr,
            )
        result = plan.run(
            q_nope, q_pe, (ckv_cache, kpe_cache), page_table, page_indptr=page_indptr, out=out, lse=lse,
            return_lse=return_lse,
        )  # fmt: skip
        return in_base_two(result, return_lse)


@functools.lru_cache(maxsize=1024)
def _mla_for(
    num_heads: int, dtype: torch.dtype, kv_dtype: torch.dtype, sm_scale: float, causal: bool
) -> kernrt.MLA:
    return kernrt.MLA(num_heads=num_heads, dtype=dtype, kv_dtype=kv_dtype, sm_scale=sm_scale, causal=causal)
