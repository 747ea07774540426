"""FlashInfer's options of attention, as kernrt's."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kernrt
from kernrt.compat.flashinfer._arguments import FP8_DTYPES, dtype_of, expect_one_of, refuse

LOG2_E = math.log2(math.e)


class Scoring(NamedTuple):
    """The options that the deprecated `forward` methods may change after `plan`."""

    causal: bool = False
    window_left: int = -1
    soft_cap: float = 0.0
    alibi: bool = False
    rope_theta: float | None = None
    rope_scale: float = 1.0
    sm_scale: float | None = None


class Heads(NamedTuple):
    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    head_dim_v: int | None
    dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype | None = None


def scoring_of(
    op: str,
    causal: bool,
    pos_encoding_mode: str,
    window_left: int,
    logits_soft_cap: float | None,
    sm_scale: float | None,
    rope_scale: float | None,
    rope_theta: float | None,
) -> Scoring:
    expect_one_of(op, "pos_encoding_mode", pos_encoding_mode, "NONE", "ROPE_LLAMA", "ALIBI")
    theta, scale = None, 1.0
    if pos_encoding_mode == "ROPE_LLAMA":
        theta = 1e4 if rope_theta is None else rope_theta
        scale = 1.0 if rope_scale is None else rope_scale
    alibi = pos_encoding_mode == "ALIBI"
    return Scoring(causal, window_left, logits_soft_cap or 0.0, alibi, theta, scale, sm_scale)


def dtypes_of(
    op: str, q_data_type: Any, kv_data_type: Any, *, fp8_queries: bool = False
) -> tuple[torch.dtype, torch.dtype]:
    dtype = dtype_of(op, "q_data_type", q_data_type)
    kv_dtype = dtype if kv_data_type is None else dtype_of(op, "kv_data_type", kv_data_type)
    if dtype in FP8_DTYPES and not fp8_queries:
        refuse(op, f"q_data_type {dtype}", "Use kernrt.Attention, whose output then has 16 bits")
    if kv_dtype != dtype and (kv_dtype not in FP8_DTYPES or dtype in FP8_DTYPES):
        refuse(op, f"kv_data_type {kv_dtype} with q_data_type {dtype}")
    return dtype, kv_dtype


def kernel_output(op: str, name: str, dtype: torch.dtype, wanted: torch.dtype) -> torch.dtype:
    """What the kernels write for queries of `dtype`, where the caller wants `wanted` in the end."""
    if wanted not in (torch.float16, torch.bfloat16, torch.float32):
        refuse(op, f"{name} {wanted}", "Ask for float16 or bfloat16")
    if dtype not in FP8_DTYPES:
        return dtype
    return torch.bfloat16 if wanted == torch.float32 else wanted


@functools.lru_cache(maxsize=1024)
def attention_for(heads: Heads, scoring: Scoring, kv_layout: str) -> kernrt.Attention:
    return kernrt.Attention(**heads._asdict(), **scoring._asdict(), layout=kv_layout)


def in_base_two(result: Any, return_lse: bool) -> Any:
    """FlashInfer's form of what kernrt returned. It fills a given `lse` even if it does not return it."""
    if isinstance(result, Tensor):
        return result
    out, lse = result
    lse.mul_(LOG2_E)
    return (out, lse) if return_lse else out
