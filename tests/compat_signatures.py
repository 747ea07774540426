"""The parameters of FlashInfer 0.2.6.post1, in order and with their defaults."""

SIGNATURES = """
activation.silu_and_mul: input out=None enable_pdl=False
activation.gelu_tanh_and_mul: input out=None enable_pdl=False
activation.gelu_and_mul: input out=None enable_pdl=False
cascade.merge_state: v_a s_a v_b s_b
cascade.merge_state_in_place: v s v_other s_other mask=None
cascade.merge_states: v s
cascade.MultiLevelCascadeAttentionWrapper.__init__: num_levels float_workspace_buffer kv_layout='NHD'
    use_cuda_graph=False qo_indptr_buf_arr=None paged_kv_indptr_buf_arr=None paged_kv_indices_buf_arr=None
    paged_kv_last_page_len_buf_arr=None
cascade.MultiLevelCascadeAttentionWrapper.reset_workspace_buffer: float_workspace_buffer
    int_workspace_buffers
cascade.MultiLevelCascadeAttentionWrapper.plan: qo_indptr_arr paged_kv_indptr_arr paged_kv_indices_arr
    paged_kv_last_page_len num_qo_heads num_kv_heads head_dim page_size causal=False
    pos_encoding_mode='NONE' use_fp16_qk_reduction=False sm_scale=None window_left=-1 logits_soft_cap=None
    rope_scale=None rope_theta=None q_data_type='float16'
cascade.MultiLevelCascadeAttentionWrapper.run: q paged_kv_cache
cascade.BatchDecodeWithSharedPrefixPagedKVCacheWrapper.__init__: float_workspace_buffer kv_layout='NHD'
cascade.BatchDecodeWithSharedPrefixPagedKVCacheWrapper.reset_workspace_buffer: float_workspace_buffer
    int_workspace_buffer
cascade.BatchDecodeWithSharedPrefixPagedKVCacheWrapper.begin_forward: unique_kv_indptr unique_kv_indices
    unique_kv_last_page_len num_qo_heads num_kv_heads head_dim page_size data_type='float16'
cascade.BatchDecodeWithSharedPrefixPagedKVCacheWrapper.forward: q k_shared v_shared unique_kv_cache
cascade.BatchDecodeWithSharedPrefixPagedKVCacheWrapper.end_forward:
cascade.BatchPrefillWithSharedPrefixPagedKVCacheWrapper.__init__: float_workspace_buffer kv_layout='NHD'
cascade.BatchPrefillWithSharedPrefixPagedKVCacheWrapper.reset_workspace_buffer: float_workspace_buffer
    int_workspace_buffer
cascade.BatchPrefillWithSharedPrefixPagedKVCacheWrapper.begin_forward: qo_indptr paged_kv_indptr
    paged_kv_indices paged_kv_last_page_len num_qo_heads num_kv_heads head_dim page_size
cascade.BatchPrefillWithSharedPrefixPagedKVCacheWrapper.forward: q k_shared v_shared unique_kv_cache
    causal=False use_fp16_qk_reduction=False sm_scale=None rope_scale=None rope_theta=None
cascade.BatchPrefillWithSharedPrefixPagedKVCacheWrapper.end_forward:
decode.single_decode_with_kv_cache: q k v kv_layout='NHD' pos_encoding_mode='NONE' use_tensor_cores=False
    q_scale=None k_scale=None v_scale=None window_left=-1 logits_soft_cap=None sm_scale=None rope_scale=None
    rope_theta=None return_lse=False
decode.BatchDecodeWithPagedKVCacheWrapper.__init__: float_workspace_buffer kv_layout='NHD'
    use_cuda_graph=False use_tensor_cores=False paged_kv_indptr_buffer=None paged_kv_indices_buffer=None
    paged_kv_last_page_len_buffer=None jit_args=None
decode.BatchDecodeWithPagedKVCacheWrapper.reset_workspace_buffer: float_workspace_buffer
    int_workspace_buffer
decode.BatchDecodeWithPagedKVCacheWrapper.plan: indptr indices last_page_len num_qo_heads num_kv_heads
    head_dim page_size pos_encoding_mode='NONE' window_left=-1 logits_soft_cap=None q_data_type='float16'
    kv_data_type=None data_type=None sm_scale=None rope_scale=None rope_theta=None non_blocking=True
decode.BatchDecodeWithPagedKVCacheWrapper.forward: q paged_kv_cache pos_encoding_mode='NONE' q_scale=None
    k_scale=None v_scale=None window_left=-1 logits_soft_cap=None sm_scale=None rope_scale=None
    rope_theta=None
decode.BatchDecodeWithPagedKVCacheWrapper.run: q paged_kv_cache *args q_scale=None k_scale=None v_scale=None
    out=None lse=None return_lse=False
decode.BatchDecodeWithPagedKVCacheWrapper.forward_return_lse: q paged_kv_cache pos_encoding_mode='NONE'
    q_scale=None k_scale=None v_scale=None window_left=-1 logits_soft_cap=None sm_scale=None rope_scale=None
    rope_theta=None
decode.BatchDecodeWithPagedKVCacheWrapper.end_forward:
decode.CUDAGraphBatchDecodeWithPagedKVCacheWrapper.__init__: workspace_buffer indptr_buffer indices_buffer
    last_page_len_buffer kv_layout='NHD' use_tensor_cores=False
gemm.SegmentGEMMWrapper.__init__: float_workspace_buffer backend='auto'
gemm.SegmentGEMMWrapper.reset_workspace_buffer: float_workspace_buffer int_workspace_buffer
gemm.SegmentGEMMWrapper.run: x weights batch_size weight_column_major out=None seg_lens=None seg_indptr=None
    weight_indices=None
gemm.bmm_fp8: A B A_scale B_scale dtype out=None
gemm.gemm_fp8_nt_groupwise: a b a_scale b_scale scale_major_mode='MN' mma_sm=1
    scale_granularity_mnk=(1,128,128) out=None out_dtype=None
gemm.gemm_fp8_nt_blockscaled: a b a_scale b_scale scale_major_mode='MN' mma_sm=1 out=None out_dtype=None
gemm.group_gemm_fp8_nt_groupwise: a b a_scale b_scale m_indptr scale_granularity_mnk=(1,128,128)
    scale_major_mode='MN' mma_sm=1 out=None out_dtype=None
mla.BatchMLAPagedAttentionWrapper.__init__: float_workspace_buffer use_cuda_graph=False qo_indptr=None
    kv_indptr=None kv_indices=None kv_len_arr=None backend='auto'
mla.BatchMLAPagedAttentionWrapper.plan: qo_indptr kv_indptr kv_indices kv_len_arr num_heads head_dim_ckv
    head_dim_kpe page_size causal sm_scale q_data_type kv_data_type use_profiler=False
mla.BatchMLAPagedAttentionWrapper.run: q_nope q_pe ckv_cache kpe_cache out=None lse=None return_lse=False
    profiler_buffer=None kv_len=None page_table=None
norm.rmsnorm: input weight eps=1e-06 out=None enable_pdl=False
norm.fused_add_rmsnorm: input residual weight eps=1e-06 enable_pdl=False
norm.gemma_rmsnorm: input weight eps=1e-06 out=None enable_pdl=False
norm.gemma_fused_add_rmsnorm: input residual weight eps=1e-06 enable_pdl=False
page.get_batch_indices_positions: append_indptr seq_lens nnz
page.get_seq_lens: kv_indptr kv_last_page_len page_size
page.append_paged_mla_kv_cache: append_ckv append_kpe batch_indices positions ckv_cache kpe_cache kv_indices
    kv_indptr kv_last_page_len
page.append_paged_kv_cache: append_key append_value batch_indices positions paged_kv_cache kv_indices
    kv_indptr kv_last_page_len kv_layout='NHD'
pod.PODWithPagedKVCacheWrapper.__init__: float_workspace_buffer kv_layout='NHD' use_cuda_graph=False
    paged_kv_indptr_buffer=None paged_kv_indices_buffer=None paged_kv_last_page_len_buffer=None
    jit_args=None
pod.PODWithPagedKVCacheWrapper.reset_workspace_buffer: float_workspace_buffer int_workspace_buffer
pod.PODWithPagedKVCacheWrapper.plan: indptr indices last_page_len num_qo_heads num_kv_heads head_dim
    page_size pos_encoding_mode='NONE' window_left=-1 q_data_type='float16' kv_data_type=None data_type=None
    sm_scale=None rope_scale=None rope_theta=None non_blocking=True
pod.PODWithPagedKVCacheWrapper.run: q_p k_p v_p q_d paged_kv_cache_d custom_mask_p=None
    packed_custom_mask_p=None causal_p=False kv_layout_p='NHD' pos_encoding_mode_p='NONE' sm_scale_p=None
    window_left_p=-1 rope_scale_p=None rope_theta_p=None return_lse_p=False custom_mask_d=None
    packed_custom_mask_d=None causal_d=False kv_layout_d='NHD' pos_encoding_mode_d='NONE' sm_scale_d=None
    window_left_d=-1 rope_scale_d=None rope_theta_d=None q_scale=None k_scale=None v_scale=None
    return_lse_d=False use_fp16_qk_reduction=False *args
pod.PODWithPagedKVCacheWrapper.end_forward:
prefill.single_prefill_with_kv_cache: q k v scale_q=None scale_k=None scale_v=None o_dtype=None
    custom_mask=None packed_custom_mask=None causal=False kv_layout='NHD' pos_encoding_mode='NONE'
    use_fp16_qk_reduction=False sm_scale=None window_left=-1 logits_soft_cap=None rope_scale=None
    rope_theta=None backend='auto' return_lse=False
prefill.BatchPrefillWithPagedKVCacheWrapper.__init__: float_workspace_buffer kv_layout='NHD'
    use_cuda_graph=False qo_indptr_buf=None paged_kv_indptr_buf=None paged_kv_indices_buf=None
    paged_kv_last_page_len_buf=None custom_mask_buf=None mask_indptr_buf=None backend='auto' jit_args=None
prefill.BatchPrefillWithPagedKVCacheWrapper.reset_workspace_buffer: float_workspace_buffer
    int_workspace_buffer
prefill.BatchPrefillWithPagedKVCacheWrapper.plan: qo_indptr paged_kv_indptr paged_kv_indices
    paged_kv_last_page_len num_qo_heads num_kv_heads head_dim_qk page_size head_dim_vo=None custom_mask=None
    packed_custom_mask=None causal=False pos_encoding_mode='NONE' use_fp16_qk_reduction=False sm_scale=None
    window_left=-1 logits_soft_cap=None rope_scale=None rope_theta=None q_data_type='float16'
    kv_data_type=None non_blocking=True prefix_len_ptr=None token_pos_in_items_ptr=None
    token_pos_in_items_len=0 max_item_len_ptr=None
prefill.BatchPrefillWithPagedKVCacheWrapper.forward: q paged_kv_cache causal=False pos_encoding_mode='NONE'
    use_fp16_qk_reduction=False k_scale=None v_scale=None window_left=-1 logits_soft_cap=None sm_scale=None
    rope_scale=None rope_theta=None
prefill.BatchPrefillWithPagedKVCacheWrapper.run: q paged_kv_cache *args k_scale=None v_scale=None out=None
    lse=None return_lse=False
prefill.BatchPrefillWithPagedKVCacheWrapper.forward_return_lse: q paged_kv_cache causal=False
    pos_encoding_mode='NONE' use_fp16_qk_reduction=False k_scale=None v_scale=None window_left=-1
    logits_soft_cap=None sm_scale=None rope_scale=None rope_theta=None
prefill.BatchPrefillWithPagedKVCacheWrapper.end_forward:
prefill.BatchPrefillWithRaggedKVCacheWrapper.__init__: float_workspace_buffer kv_layout='NHD'
    use_cuda_graph=False qo_indptr_buf=None kv_indptr_buf=None custom_mask_buf=None mask_indptr_buf=None
    backend='auto' jit_args=None
prefill.BatchPrefillWithRaggedKVCacheWrapper.reset_workspace_buffer: float_workspace_buffer
    int_workspace_buffer
prefill.BatchPrefillWithRaggedKVCacheWrapper.plan: qo_indptr kv_indptr num_qo_heads num_kv_heads head_dim_qk
    head_dim_vo=None custom_mask=None packed_custom_mask=None causal=False pos_encoding_mode='NONE'
    use_fp16_qk_reduction=False window_left=-1 logits_soft_cap=None sm_scale=None rope_scale=None
    rope_theta=None q_data_type='float16' kv_data_type=None non_blocking=True prefix_len_ptr=None
    token_pos_in_items_ptr=None token_pos_in_items_len=0 max_item_len_ptr=None
prefill.BatchPrefillWithRaggedKVCacheWrapper.forward: q k v causal=False pos_encoding_mode='NONE'
    use_fp16_qk_reduction=False window_left=-1 logits_soft_cap=None sm_scale=None rope_scale=None
    rope_theta=None
prefill.BatchPrefillWithRaggedKVCacheWrapper.run: q k v *args out=None lse=None return_lse=False
prefill.BatchPrefillWithRaggedKVCacheWrapper.forward_return_lse: q k v causal=False pos_encoding_mode='NONE'
    use_fp16_qk_reduction=False window_left=-1 logits_soft_cap=None sm_scale=None rope_scale=None
    rope_theta=None
prefill.BatchPrefillWithRaggedKVCacheWrapper.end_forward:
quantization.packbits: x bitorder='big'
quantization.segment_packbits: x indptr bitorder='big'
rope.apply_rope_inplace: q k indptr offsets rotary_dim=None interleave=False rope_scale=1 rope_theta=10000.0
rope.apply_rope_pos_ids_inplace: q k pos_ids rotary_dim=None interleave=False rope_scale=1
    rope_theta=10000.0
rope.apply_llama31_rope_inplace: q k indptr offsets rotary_dim=None interleave=False rope_scale=8
    rope_theta=500000.0 low_freq_factor=1 high_freq_factor=4 old_context_len=8192
rope.apply_llama31_rope_pos_ids_inplace: q k pos_ids rotary_dim=None interleave=False rope_scale=8
    rope_theta=500000.0 low_freq_factor=1 high_freq_factor=4 old_context_len=8192
rope.apply_rope: q k indptr offsets rotary_dim=None interleave=False rope_scale=1 rope_theta=10000.0
rope.apply_rope_pos_ids: q k pos_ids rotary_dim=None interleave=False rope_scale=1 rope_theta=10000.0
rope.apply_llama31_rope: q k indptr offsets rotary_dim=None interleave=False rope_scale=8
    rope_theta=500000.0 low_freq_factor=1 high_freq_factor=4 old_context_len=8192
rope.apply_llama31_rope_pos_ids: q k pos_ids rotary_dim=None interleave=False rope_scale=8
    rope_theta=500000.0 low_freq_factor=1 high_freq_factor=4 old_context_len=8192
rope.apply_rope_with_cos_sin_cache: positions query key head_size cos_sin_cache is_neox=True
rope.apply_rope_with_cos_sin_cache_inplace: positions query key head_size cos_sin_cache is_neox=True
sampling.sampling_from_logits: logits indices=None deterministic=True generator=None check_nan=False
sampling.sampling_from_probs: probs indices=None deterministic=True generator=None check_nan=False
sampling.top_p_sampling_from_probs: probs top_p indices=None deterministic=True generator=None
    check_nan=False
sampling.top_k_sampling_from_probs: probs top_k indices=None deterministic=True generator=None
    check_nan=False
sampling.min_p_sampling_from_probs: probs min_p indices=None deterministic=True generator=None
    check_nan=False
sampling.top_k_top_p_sampling_from_logits: logits top_k top_p indices=None filter_apply_order='top_k_first'
    deterministic=True generator=None check_nan=False
sampling.top_k_top_p_sampling_from_probs: probs top_k top_p indices=None filter_apply_order='top_k_first'
    deterministic=True generator=None check_nan=False
sampling.top_p_renorm_probs: probs top_p
sampling.top_k_renorm_probs: probs top_k
sampling.top_k_mask_logits: logits top_k
sampling.chain_speculative_sampling: draft_probs draft_token_ids target_probs
    maybe_output_accepted_token_num=None maybe_output_emitted_draft_token_num=None deterministic=True
    generator=None
sparse.convert_bsr_mask_layout: mask indptr
sparse.BlockSparseAttentionWrapper.__init__: float_workspace_buffer backend='auto'
sparse.BlockSparseAttentionWrapper.reset_workspace_buffer: float_workspace_buffer int_workspace_buffer
sparse.BlockSparseAttentionWrapper.plan: indptr indices M N R C num_qo_heads num_kv_heads head_dim mask=None
    packed_mask=None causal=False pos_encoding_mode='NONE' use_fp16_qk_reduction=False logits_soft_cap=None
    sm_scale=None rope_scale=None rope_theta=None q_data_type='float16' kv_data_type=None
    o_data_type='float16' non_blocking=True
sparse.BlockSparseAttentionWrapper.forward: q k v scale_q=None scale_k=None scale_v=None
    pos_encoding_mode='NONE' use_fp16_qk_reduction=False logits_soft_cap=None sm_scale=None rope_scale=None
    rope_theta=None
sparse.BlockSparseAttentionWrapper.run: q k v scale_q=None scale_k=None scale_v=None out=None lse=None
    return_lse=False
sparse.BlockSparseAttentionWrapper.end_forward:
"""

TOP_LEVEL = """
gelu_and_mul gelu_tanh_and_mul silu_and_mul BatchDecodeWithSharedPrefixPagedKVCacheWrapper
BatchPrefillWithSharedPrefixPagedKVCacheWrapper MultiLevelCascadeAttentionWrapper merge_state
merge_state_in_place merge_states BatchDecodeMlaWithPagedKVCacheWrapper BatchDecodeWithPagedKVCacheWrapper
CUDAGraphBatchDecodeWithPagedKVCacheWrapper single_decode_with_kv_cache fp4_quantize cutlass_fused_moe
SegmentGEMMWrapper bmm_fp8 BatchMLAPagedAttentionWrapper fused_add_rmsnorm gemma_fused_add_rmsnorm
gemma_rmsnorm rmsnorm append_paged_kv_cache append_paged_mla_kv_cache get_batch_indices_positions
get_seq_lens PODWithPagedKVCacheWrapper BatchPrefillWithPagedKVCacheWrapper
BatchPrefillWithRaggedKVCacheWrapper single_prefill_with_kv_cache single_prefill_with_kv_cache_return_lse
packbits segment_packbits apply_llama31_rope apply_llama31_rope_inplace apply_llama31_rope_pos_ids
apply_llama31_rope_pos_ids_inplace apply_rope apply_rope_inplace apply_rope_pos_ids
apply_rope_pos_ids_inplace apply_rope_with_cos_sin_cache apply_rope_with_cos_sin_cache_inplace
chain_speculative_sampling min_p_sampling_from_probs sampling_from_logits sampling_from_probs
top_k_mask_logits top_k_renorm_probs top_k_sampling_from_probs top_k_top_p_sampling_from_logits
top_k_top_p_sampling_from_probs top_p_renorm_probs top_p_sampling_from_probs BlockSparseAttentionWrapper
"""
