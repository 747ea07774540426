"""The same step on FlashInfer and cuBLAS. FlashInfer plans on the host, so its plan is not timed."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from benchmarks.attention_peers import new_workspace
from benchmarks.harness import Tensor
from benchmarks.model.cases import NORM_EPS, PAGE_SIZE, ROPE_THETA, Case
from benchmarks.model.inputs import FP8_MAX, Batch, Cache, Projection, Weights
from benchmarks.model.step import Outputs, Step
from benchmarks.peers import import_flashinfer

FP8 = torch.float8_e4m3fn


def attention_kernels(case: Case) -> tuple[str, ...]:
    """Those of FlashInfer that might be the fastest."""
    return ("fa2", "xqa") if case.is_decode else ("fa3",)


def peer_step(case: Case, planned: Batch, kernel: str) -> Step:
    flashinfer, model = import_flashinfer(), case.model
    rows = torch.arange(case.requests + 1, dtype=torch.int32, device="cuda")
    requests = rows[:-1].repeat_interleave(case.qo_len)
    page_indptr, page_ids = rows * planned.page_table.shape[1], planned.page_table.flatten()
    last_page_lens = (planned.kv_lens - 1) % PAGE_SIZE + 1
    attend = _plan(case, planned, kernel, page_indptr, page_ids, last_page_lens)

    def step(weights: Weights, caches: list[Cache], batch: Batch) -> Outputs:
        x, residual = None, weights.embedding[batch.token_ids]
        for layer, pages in zip(weights.layers, map(tuple, caches), strict=True):
            x = _add_and_norm(x, residual, layer.attention_norm, layer.qkv)
            qkv = _project(x, layer.qkv).view(case.tokens, -1, model.head_dim)
            q, k, v = qkv.split([model.qo_heads, model.kv_heads, model.kv_heads], dim=1)
            # Not in place, since XQA needs a dense q.
            q, k = flashinfer.apply_rope_pos_ids(q, k, batch.positions, rope_theta=ROPE_THETA)
            flashinfer.append_paged_kv_cache(
                k, v, requests, batch.positions, pages, page_ids, page_indptr, last_page_lens
            )
            x = attend(q, pages).view(case.tokens, -1)
            if case.is_fp8:
                x = _compiled(_quantize)(x, layer.attention_out.input_scale)
            x = _add_and_norm(_project(x, layer.attention_out), residual, layer.mlp_norm, layer.gate_up)
            x = _project(x, layer.gate_up)
            if case.is_fp8:
                x = _compiled(_gate_and_quantize)(x, layer.down.input_scale)
            else:
                x = flashinfer.silu_and_mul(x)
            x = _project(x, layer.down)
        x = _add_and_norm(x, residual, weights.final_norm, weights.head)
        logits = _project(x[-case.requests :], weights.head)
        return Outputs(logits.argmax(-1), logits, caches)

    return step


def _plan(case: Case, batch: Batch, kernel: str, *page_lists: Tensor) -> Callable[..., Tensor]:
    flashinfer, model = import_flashinfer(), case.model
    if kernel == "xqa":
        return partial(
            flashinfer.decode.xqa_batch_decode_with_kv_cache,
            workspace_buffer=new_workspace(),
            block_tables=batch.page_table,
            seq_lens=batch.kv_lens,
            max_seq_len=case.kv_len,
            bmm1_scale=model.head_dim**-0.5,
        )
    sizes = model.qo_heads, model.kv_heads, model.head_dim, PAGE_SIZE
    if case.is_decode:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            new_workspace(), use_tensor_cores=True, backend=kernel
        )
        wrapper.plan(*page_lists, *sizes, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(new_workspace(), backend=kernel)
        wrapper.plan(batch.qo_indptr, *page_lists, *sizes, causal=True, q_data_type=torch.bfloat16)
    run: Callable[..., Tensor] = wrapper.run
    return run


def _project(x: Tensor, by: Projection) -> Tensor:
    if by.weight_scale is None:
        return x @ by.weight.T
    return torch._scaled_mm(x, by.weight.T, by.input_scale, by.weight_scale, out_dtype=torch.bfloat16)


def _add_and_norm(x: Tensor | None, residual: Tensor, weight: Tensor, feeds: Projection) -> Tensor:
    norm = import_flashinfer().norm
    if feeds.input_scale is None:
        if x is None:
            return norm.rmsnorm(residual, weight, NORM_EPS)
        norm.fused_add_rmsnorm(x, residual, weight, NORM_EPS)
        return x
    out, scale = torch.empty_like(residual, dtype=FP8), feeds.input_scale.view(1)
    if x is None:
        norm.rmsnorm_quant(out, residual, weight, scale, NORM_EPS)
    else:
        norm.fused_add_rmsnorm_quant(out, x, residual, weight, scale, NORM_EPS)
    return out


@cache
def _compiled(function: Callable[..., Tensor]) -> Any:
    """One Triton kernel, for the two quantisers that FlashInfer lacks."""
    return torch.compile(function, dynamic=False)


def _quantize(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def _gate_and_quantize(x: Tensor, scale: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return _quantize(torch.nn.functional.silu(gate) * up, scale)
