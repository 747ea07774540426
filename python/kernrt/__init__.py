"""The kernels of LLM serving. The arrays choose the framework (PyTorch, JAX, CuPy, NumPy) and device."""

from kernrt._activation import clamped_swiglu, gelu_and_mul, silu_and_mul
from kernrt._all_reduce import AllReduce
from kernrt._attention import Attention, attention
from kernrt._bits import apply_token_bitmask, packbits, segment_packbits
from kernrt._cache import append_kv
from kernrt._gemm import gated_linear, gated_linear_and_quantize, gemm, grouped_linear, linear
from kernrt._int4 import dequantize_awq, pack_int4, repack_awq, repack_gptq
from kernrt._jit.errors import CompileError
from kernrt._library import native as _library_native
from kernrt._merge import merge_states
from kernrt._mla import MLA, MLAPlan, append_mla
from kernrt._moe import moe, moe_combine, moe_permute, moe_sort
from kernrt._norm import add_rmsnorm, layernorm, rmsnorm
from kernrt._pages import kv_lens_from_pages, locate_tokens
from kernrt._plan import Plan
from kernrt._qkv import rope_and_append
from kernrt._quantize import add_rmsnorm_and_quantize, gate_and_quantize, quantize, rmsnorm_and_quantize
from kernrt._rope import rope
from kernrt._route import moe_route
from kernrt._sampling import filter_logits, renormalize, sample, softmax, top_k
from kernrt._speculation import build_tree, verify_chain, verify_tree
from kernrt._user_ops import jit, load_op
from kernrt._variants.definition import AttentionVariant

__version__ = _library_native.call_for_text("kernrt.version")

__all__ = [
    "MLA",
    "AllReduce",
    "Attention",
    "AttentionVariant",
    "CompileError",
    "MLAPlan",
    "Plan",
    "add_rmsnorm",
    "add_rmsnorm_and_quantize",
    "append_kv",
    "append_mla",
    "apply_token_bitmask",
    "attention",
    "build_tree",
    "clamped_swiglu",
    "dequantize_awq",
    "filter_logits",
    "gate_and_quantize",
    "gated_linear",
    "gated_linear_and_quantize",
    "gelu_and_mul",
    "gemm",
    "grouped_linear",
    "jit",
    "kv_lens_from_pages",
    "layernorm",
    "linear",
    "load_op",
    "locate_tokens",
    "merge_states",
    "moe",
    "moe_combine",
    "moe_permute",
    "moe_route",
    "moe_sort",
    "pack_int4",
    "packbits",
    "quantize",
    "renormalize",
    "repack_awq",
    "repack_gptq",
    "rmsnorm",
    "rmsnorm_and_quantize",
    "rope",
    "rope_and_append",
    "sample",
    "segment_packbits",
    "silu_and_mul",
    "softmax",
    "top_k",
    "verify_chain",
    "verify_tree",
]
