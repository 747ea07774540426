"""FlashInfer 0.2.6's Python API over kernrt's ops: `import kernrt.compat.flashinfer as flashinfer`.

It needs PyTorch. What it does not support raises `NotImplementedError`; docs/migration.md has the list.
"""

from kernrt.compat.flashinfer import (
    activation,
    cascade,
    decode,
    fp4_quantization,
    fused_moe,
    gemm,
    mla,
    norm,
    page,
    pod,
    prefill,
    quantization,
    rope,
    sampling,
    sparse,
)
from kernrt.compat.flashinfer.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from kernrt.compat.flashinfer.cascade import (
    BatchDecodeWithSharedPrefixPagedKVCacheWrapper,
    BatchPrefillWithSharedPrefixPagedKVCacheWrapper,
    MultiLevelCascadeAttentionWrapper,
    merge_state,
    merge_state_in_place,
    merge_states,
)
from kernrt.compat.flashinfer.decode import (
    BatchDecodeMlaWithPagedKVCacheWrapper,
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
    single_decode_with_kv_cache,
)
from kernrt.compat.flashinfer.fp4_quantization import fp4_quantize
from kernrt.compat.flashinfer.fused_moe import cutlass_fused_moe
from kernrt.compat.flashinfer.gemm import SegmentGEMMWrapper, bmm_fp8
from kernrt.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper
from kernrt.compat.flashinfer.norm import fused_add_rmsnorm, gemma_fused_add_rmsnorm, gemma_rmsnorm, rmsnorm
from kernrt.compat.flashinfer.page import (
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
    get_seq_lens,
)
from kernrt.compat.flashinfer.pod import PODWithPagedKVCacheWrapper
from kernrt.compat.flashinfer.prefill import (
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
)
from kernrt.compat.flashinfer.quantization import packbits, segment_packbits
from kernrt.compat.flashinfer.rope import (
    apply_llama31_rope,
    apply_llama31_rope_inplace,
    apply_llama31_rope_pos_ids,
    apply_llama31_rope_pos_ids_inplace,
    apply_rope,
    apply_rope_inplace,
    apply_rope_pos_ids,
    apply_rope_pos_ids_inplace,
    apply_rope_with_cos_sin_cache,
    apply_rope_with_cos_sin_cache_inplace,
)
from kernrt.compat.flashinfer.sampling import (
    chain_speculative_sampling,
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    top_k_mask_logits,
    top_k_renorm_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_renorm_probs,
    top_p_sampling_from_probs,
)
from kernrt.compat.flashinfer.sparse import BlockSparseAttentionWrapper

# That of the interface, which engines test for.
__version__ = "0.2.6.post1"

__all__ = [
    "BatchDecodeMlaWithPagedKVCacheWrapper",
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchDecodeWithSharedPrefixPagedKVCacheWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "BatchPrefillWithSharedPrefixPagedKVCacheWrapper",
    "BlockSparseAttentionWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "MultiLevelCascadeAttentionWrapper",
    "PODWithPagedKVCacheWrapper",
    "SegmentGEMMWrapper",
    "activation",
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "bmm_fp8",
    "cascade",
    "chain_speculative_sampling",
    "cutlass_fused_moe",
    "decode",
    "fp4_quantization",
    "fp4_quantize",
    "fused_add_rmsnorm",
    "fused_moe",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemm",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "get_batch_indices_positions",
    "get_seq_lens",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "min_p_sampling_from_probs",
    "mla",
    "norm",
    "packbits",
    "page",
    "pod",
    "prefill",
    "quantization",
    "rmsnorm",
    "rope",
    "sampling",
    "sampling_from_logits",
    "sampling_from_probs",
    "segment_packbits",
    "silu_and_mul",
    "single_decode_with_kv_cache",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "sparse",
    "top_k_mask_logits",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]
