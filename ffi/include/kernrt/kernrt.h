/* kernrt's C interface. `python -m kernrt` prints the flags that compile and link against it.
 *
 * Every op takes a struct of arguments. Call its _init first, then set fields: the struct starts with its own
 * size, so a compiled program keeps working when later versions append options. A NULL tensor is an absent
 * one. `stream` is a cudaStream_t, and is not used for tensors on the CPU, where the call returns when it is
 * done.
 *
 * kernrt_<op>_scratch_size checks the arguments without reading any tensor's memory, and gives the bytes
 * that the op's `scratch` must have; 0 for an op that takes none.
 */
#ifndef KERNRT_KERNRT_H_
#define KERNRT_KERNRT_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  KERNRT_OK = 0,
  KERNRT_VALUE_ERROR = 1,   /* a shape, stride, device, size or value; nothing was launched */
  KERNRT_TYPE_ERROR = 2,    /* a dtype, or a missing tensor; nothing was launched */
  KERNRT_RUNTIME_ERROR = 3, /* CUDA or another rank failed, or the build has no kernels for the GPU */
} KernrtStatus;

/* The message of this thread's last failed call. Valid until its next failed call. */
const char* kernrt_last_error(void);

const char* kernrt_version(void);

/* clang-format off */
/* BEGIN GENERATED: ffi/generate_header.py writes this part from the ops' declarations. */

/* residual += x, and x becomes the rmsnorm of that sum before it is rounded. */
typedef struct {
  size_t struct_size;
  /* [..., width], float16, bfloat16 or float32; updated */
  const DLTensor* x;
  /* like x; updated */
  const DLTensor* residual;
  /* [width], of x's dtype */
  const DLTensor* weight;
  /* added to the mean square; default 1e-06 */
  double eps;
  /* added to the weight, in fp32; Gemma's is 1; default 0 */
  double weight_offset;
} KernrtAddRmsnormArgs;
void kernrt_add_rmsnorm_defaults(void* fields, size_t struct_size);
static inline void kernrt_add_rmsnorm_args_init(KernrtAddRmsnormArgs* fields) {
  kernrt_add_rmsnorm_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_add_rmsnorm(const KernrtAddRmsnormArgs* args, void* stream);
KernrtStatus kernrt_add_rmsnorm_scratch_size(const KernrtAddRmsnormArgs* args, int64_t* bytes);

/* residual += x, and the rmsnorm of that sum is quantised, with no rounding in between. */
typedef struct {
  size_t struct_size;
  /* [..., width], float16, bfloat16 or float32 */
  const DLTensor* x;
  /* like x; updated */
  const DLTensor* residual;
  /* [width], of x's dtype */
  const DLTensor* weight;
  /* [..., width], float8_e4m3fn, float8_e5m2 or int8; written */
  const DLTensor* out;
  /* [..., groups], float32, with any strides; without it no scale is computed, and the given one is used;
   * written; may be NULL */
  const DLTensor* out_scales;
  /* the elements of a row that share a computed scale, or 0 for all; default 0 */
  int64_t group_size;
  /* the given scale: real = stored * scale; default 1 */
  double scale;
  /* in place of the number: float32, one element; may be NULL */
  const DLTensor* scales;
  /* added to the mean square; default 1e-06 */
  double eps;
  /* added to the weight, in fp32; Gemma's is 1; default 0 */
  double weight_offset;
} KernrtAddRmsnormAndQuantizeArgs;
void kernrt_add_rmsnorm_and_quantize_defaults(void* fields, size_t struct_size);
static inline void kernrt_add_rmsnorm_and_quantize_args_init(KernrtAddRmsnormAndQuantizeArgs* fields) {
  kernrt_add_rmsnorm_and_quantize_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_add_rmsnorm_and_quantize(const KernrtAddRmsnormAndQuantizeArgs* args, void* stream);
KernrtStatus kernrt_add_rmsnorm_and_quantize_scratch_size(const KernrtAddRmsnormAndQuantizeArgs* args, int64_t* bytes);

/* One rank's place in an all-reduce. */
typedef struct {
  size_t struct_size;
  /* from 0, below world_size; default 0 */
  int64_t rank;
  /* the number of ranks, 1 to 8; default 0 */
  int64_t world_size;
  /* the index of this rank's GPU, or -1 for the CPU; default -1 */
  int64_t gpu;
  /* the seconds that a call waits for another rank before it fails; default 120 */
  double timeout;
} KernrtAllReduceConfig;
void kernrt_all_reduce_config_defaults(void* fields, size_t struct_size);
static inline void kernrt_all_reduce_config_init(KernrtAllReduceConfig* fields) {
  kernrt_all_reduce_config_defaults(fields, sizeof *fields);
}

/* out = the sum of all ranks' x: in fp32, in the order of the ranks, and rounded once. */
typedef struct {
  size_t struct_size;
  /* [..., width], float16, bfloat16 or float32, of one shape on all ranks */
  const DLTensor* x;
  /* like x, and may be x; written */
  const DLTensor* out;
} KernrtAllReduceSumArgs;
void kernrt_all_reduce_sum_defaults(void* fields, size_t struct_size);
static inline void kernrt_all_reduce_sum_args_init(KernrtAllReduceSumArgs* fields) {
  kernrt_all_reduce_sum_defaults(fields, sizeof *fields);
}

/* x becomes the rounded sum of all ranks' x, and add_rmsnorm follows. */
typedef struct {
  size_t struct_size;
  /* [..., width], float16, bfloat16 or float32, of one shape on all ranks; updated */
  const DLTensor* x;
  /* like x; updated */
  const DLTensor* residual;
  /* [width], of x's dtype */
  const DLTensor* weight;
  /* added to the mean square; default 1e-06 */
  double eps;
  /* added to the weight, in fp32; Gemma's is 1; default 0 */
  double weight_offset;
} KernrtAllReduceSumAndAddRmsnormArgs;
void kernrt_all_reduce_sum_and_add_rmsnorm_defaults(void* fields, size_t struct_size);
static inline void kernrt_all_reduce_sum_and_add_rmsnorm_args_init(KernrtAllReduceSumAndAddRmsnormArgs* fields) {
  kernrt_all_reduce_sum_and_add_rmsnorm_defaults(fields, sizeof *fields);
}

/* Stores each token's keys and values, divided by their scales, in its slot of a paged cache. */
typedef struct {
  size_t struct_size;
  /* [..., heads, dim], float16, bfloat16, float32, or the FP8 dtype of the caches */
  const DLTensor* k;
  /* [..., heads, dim_v], of k's dtype */
  const DLTensor* v;
  /* [pages, page_size, heads, dim], of k's dtype, float8_e4m3fn or float8_e5m2; updated */
  const DLTensor* k_cache;
  /* [pages, page_size, heads, dim_v], of k_cache's dtype; updated */
  const DLTensor* v_cache;
  /* [...], int32 or int64: page * page_size + offset, or -1 to skip the token */
  const DLTensor* slots;
  /* NHD, or HND for caches of [pages, heads, page_size, dim]; default "NHD" */
  const char* layout;
  /* real = stored * scale; default 1 */
  double k_scale;
  /* in place of the number: float32, one element or one for each head; may be NULL */
  const DLTensor* k_scales;
  /* real = stored * scale; default 1 */
  double v_scale;
  /* in place of the number: float32, one element or one for each head; may be NULL */
  const DLTensor* v_scales;
} KernrtAppendKvArgs;
void kernrt_append_kv_defaults(void* fields, size_t struct_size);
static inline void kernrt_append_kv_args_init(KernrtAppendKvArgs* fields) {
  kernrt_append_kv_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_append_kv(const KernrtAppendKvArgs* args, void* stream);
KernrtStatus kernrt_append_kv_scratch_size(const KernrtAppendKvArgs* args, int64_t* bytes);

/* Stores each token's latent and rotary key, divided by the scale, in its slot of MLA's cache. */
typedef struct {
  size_t struct_size;
  /* [..., 512], float16, bfloat16, float32, or the FP8 dtype of the cache */
  const DLTensor* latent;
  /* [..., 64], of latent's dtype */
  const DLTensor* k_pe;
  /* [pages, page_size, 576], or with pe_cache the first 512 of those channels; updated */
  const DLTensor* cache;
  /* [pages, page_size, 64], of cache's dtype; updated; may be NULL */
  const DLTensor* pe_cache;
  /* [...], int32 or int64: page * page_size + offset, or -1 to skip the token */
  const DLTensor* slots;
  /* real = stored * scale; default 1 */
  double kv_scale;
  /* in place of the number: float32, one element; may be NULL */
  const DLTensor* kv_scales;
} KernrtAppendMlaArgs;
void kernrt_append_mla_defaults(void* fields, size_t struct_size);
static inline void kernrt_append_mla_args_init(KernrtAppendMlaArgs* fields) {
  kernrt_append_mla_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_append_mla(const KernrtAppendMlaArgs* args, void* stream);
KernrtStatus kernrt_append_mla_scratch_size(const KernrtAppendMlaArgs* args, int64_t* bytes);

/* Sets logit t of a row to -inf where bit t % 32 of word t / 32 of its mask is 0. */
typedef struct {
  size_t struct_size;
  /* [..., vocabulary], float16, bfloat16 or float32; updated */
  const DLTensor* logits;
  /* [..., words], int32 or uint32; logits beyond it stay as they are */
  const DLTensor* bitmask;
  /* [count], int32 or int64: the only rows to mask, of two 2-D arrays; -1 is padding; may be NULL */
  const DLTensor* indices;
} KernrtApplyTokenBitmaskArgs;
void kernrt_apply_token_bitmask_defaults(void* fields, size_t struct_size);
static inline void kernrt_apply_token_bitmask_args_init(KernrtApplyTokenBitmaskArgs* fields) {
  kernrt_apply_token_bitmask_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_apply_token_bitmask(const KernrtApplyTokenBitmaskArgs* args, void* stream);
KernrtStatus kernrt_apply_token_bitmask_scratch_size(const KernrtApplyTokenBitmaskArgs* args, int64_t* bytes);

/* Attention for one request, with no plan to make. */
typedef struct {
  size_t struct_size;
  /* [tokens, num_qo_heads, head_dim] */
  const DLTensor* q;
  /* [keys, num_kv_heads, head_dim], or for HND [num_kv_heads, keys, head_dim] */
  const DLTensor* k;
  /* like k, with a last axis of head_dim_v */
  const DLTensor* v;
  /* like q, with the last axis of v, and 16-bit where q is FP8; written */
  const DLTensor* out;
  /* float32 [tokens, num_qo_heads]: the natural log-sum-exp of the scores; written; may be NULL */
  const DLTensor* lse;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* bool [tokens, width], or uint8 with eight keys to a byte from the lowest bit: which of its request's last
   * keys a token sees; may be NULL */
  const DLTensor* mask;
  /* the keys in a row of a packed mask; -1 for all its bits; default -1 */
  int64_t mask_width;
  /* float32, float16 or bfloat16 [num_qo_heads]: a score that joins the softmax, with no value; may be
   * NULL */
  const DLTensor* sinks;
  /* float32 [num_qo_heads], in place of the standard slopes; may be NULL */
  const DLTensor* alibi_slopes;
  /* real = stored * scale; default 1 */
  double q_scale;
  /* in place of the number: float32, one element or one for each head; may be NULL */
  const DLTensor* q_scales;
  /* real = stored * scale; default 1 */
  double k_scale;
  /* in place of the number: float32, one element or one for each head; may be NULL */
  const DLTensor* k_scales;
  /* real = stored * scale; default 1 */
  double v_scale;
  /* in place of the number: float32, one element or one for each head; may be NULL */
  const DLTensor* v_scales;
  /* a query sees the keys up to its own, counted from the request's end; default false */
  int64_t causal;
  /* a query sees at most this many keys before its own; -1 for all; default -1 */
  int64_t window_left;
  /* a score x becomes soft_cap * tanh(x / soft_cap); 0 for none; default 0 */
  double soft_cap;
  /* adds a head's slope times the key's position less the query's to each score; default false */
  int64_t alibi;
  /* rotates q and k as they are read, in halves; 0 for no rotation; default 0 */
  double rope_theta;
  /* divides the positions for that rotation; default 1 */
  double rope_scale;
  /* multiplies the scores; 0 for 1 / sqrt(head_dim); default 0 */
  double sm_scale;
  /* NHD or HND: the order of the token and head axes of k and v; default "NHD" */
  const char* layout;
  /* a token's bits do not depend on the batch, or on how its request was chunked; default false */
  int64_t batch_invariant;
  /* the height of a block of a sparse pattern; 0 for no pattern; default 0 */
  int64_t block_queries;
  /* its width; default 0 */
  int64_t block_keys;
  /* int32 or int64 [rows + 1]: the entries of block_indices for each row of blocks, request after request;
   * may be NULL */
  const DLTensor* block_indptr;
  /* int32 or int64 [entries]: the columns of blocks that a row sees, ascending; may be NULL */
  const DLTensor* block_indices;
} KernrtAttentionArgs;
void kernrt_attention_defaults(void* fields, size_t struct_size);
static inline void kernrt_attention_args_init(KernrtAttentionArgs* fields) {
  kernrt_attention_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_attention(const KernrtAttentionArgs* args, void* stream);
KernrtStatus kernrt_attention_scratch_size(const KernrtAttentionArgs* args, int64_t* bytes);

/* What stays the same from step to step. Head counts are those of one shard. */
typedef struct {
  size_t struct_size;
  /* a multiple of num_kv_heads; default 0 */
  int64_t num_qo_heads;
  /* at least 1; default 0 */
  int64_t num_kv_heads;
  /* of q and k: a multiple of 8 up to 256, or 512; default 0 */
  int64_t head_dim;
  /* of v and the output; 0 for head_dim; default 0 */
  int64_t head_dim_v;
  /* of q: float16, bfloat16, float8_e4m3fn or float8_e5m2; on the CPU also float32; default "bfloat16" */
  const char* dtype;
  /* of k and v: an FP8 type, or empty for dtype; default "" */
  const char* kv_dtype;
  /* with a dtype of FP8, float16 or bfloat16; empty for dtype, or for bfloat16 with FP8; default "" */
  const char* out_dtype;
  /* a query sees the keys up to its own, counted from the request's end; default false */
  int64_t causal;
  /* a query sees at most this many keys before its own; -1 for all; default -1 */
  int64_t window_left;
  /* a score x becomes soft_cap * tanh(x / soft_cap); 0 for none; default 0 */
  double soft_cap;
  /* adds a head's slope times the key's position less the query's to each score; default false */
  int64_t alibi;
  /* rotates q and k as they are read, in halves; 0 for no rotation; default 0 */
  double rope_theta;
  /* divides the positions for that rotation; default 1 */
  double rope_scale;
  /* multiplies the scores; 0 for 1 / sqrt(head_dim); default 0 */
  double sm_scale;
  /* NHD or HND: the order of the token and head axes of k and v; default "NHD" */
  const char* layout;
  /* a token's bits do not depend on the batch, or on how its request was chunked; default false */
  int64_t batch_invariant;
} KernrtAttentionConfig;
void kernrt_attention_config_defaults(void* fields, size_t struct_size);
static inline void kernrt_attention_config_init(KernrtAttentionConfig* fields) {
  kernrt_attention_config_defaults(fields, sizeof *fields);
}

/* Finds the parents, positions and attention mask of each request's tree of drafts. Each array of indices is
 * int32 or int64. */
typedef struct {
  size_t struct_size;
  /* [batch, nodes]: an earlier node, or -1 for the root and for padding; with selected, EAGLE's
   * parent_list */
  const DLTensor* parents;
  /* [batch], the tokens before the root */
  const DLTensor* prefix_lens;
  /* [batch, nodes - 1], EAGLE's selected_index; may be NULL */
  const DLTensor* selected;
  /* [batch, nodes], as verify_tree takes them; written */
  const DLTensor* out_parents;
  /* [batch * nodes]: prefix_len + depth, or -1 for padding; written */
  const DLTensor* positions;
  /* each node and its ancestors: bool [batch * nodes, nodes], or uint8 with eight nodes to a byte from the
   * lowest bit; written */
  const DLTensor* mask;
  /* with selected, the candidates that EAGLE draws under each parent; default 0 */
  int64_t top_k;
} KernrtBuildTreeArgs;
void kernrt_build_tree_defaults(void* fields, size_t struct_size);
static inline void kernrt_build_tree_args_init(KernrtBuildTreeArgs* fields) {
  kernrt_build_tree_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_build_tree(const KernrtBuildTreeArgs* args, void* stream);
KernrtStatus kernrt_build_tree_scratch_size(const KernrtBuildTreeArgs* args, int64_t* bytes);

/* out = (up + 1) * gate * sigmoid(alpha * gate), after gate and up are clamped by limit. */
typedef struct {
  size_t struct_size;
  /* [..., 2 * width], float16, bfloat16 or float32 */
  const DLTensor* x;
  /* [..., width], of x's dtype; may be the gate half of x; written */
  const DLTensor* out;
  /* the slope of clamped_swiglu's sigmoid; default 1.702 */
  double alpha;
  /* clamped_swiglu's bound on gate, and on the magnitude of up; default 7 */
  double limit;
  /* whether gates and ups take turns, rather than fill half a row each; default false */
  int64_t interleave;
} KernrtClampedSwigluArgs;
void kernrt_clamped_swiglu_defaults(void* fields, size_t struct_size);
static inline void kernrt_clamped_swiglu_args_init(KernrtClampedSwigluArgs* fields) {
  kernrt_clamped_swiglu_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_clamped_swiglu(const KernrtClampedSwigluArgs* args, void* stream);
KernrtStatus kernrt_clamped_swiglu_scratch_size(const KernrtClampedSwigluArgs* args, int64_t* bytes);

/* The weights of a layer of an AWQ checkpoint: (value - zero point) * scale, rounded once. */
typedef struct {
  size_t struct_size;
  /* [..., K, N / 8], int32 */
  const DLTensor* qweight;
  /* [..., groups, N], float16 or bfloat16 */
  const DLTensor* scales;
  /* [..., groups, N / 8], int32 */
  const DLTensor* qzeros;
  /* [..., K, N], of the dtype of scales; written */
  const DLTensor* out;
} KernrtDequantizeAwqArgs;
void kernrt_dequantize_awq_defaults(void* fields, size_t struct_size);
static inline void kernrt_dequantize_awq_args_init(KernrtDequantizeAwqArgs* fields) {
  kernrt_dequantize_awq_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_dequantize_awq(const KernrtDequantizeAwqArgs* args, void* stream);
KernrtStatus kernrt_dequantize_awq_scratch_size(const KernrtDequantizeAwqArgs* args, int64_t* bytes);

/* Copies the logits that stay, and gives the others -inf. */
typedef struct {
  size_t struct_size;
  /* [..., vocabulary], float16, bfloat16 or float32 */
  const DLTensor* logits;
  /* like logits; written */
  const DLTensor* out;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* 0 leaves only the greatest; default 1 */
  double temperature;
  /* in place of temperature: one element or one a row, of any float dtype; may be NULL */
  const DLTensor* temperatures;
  /* how many tokens stay, or 0 or less for all; default 0 */
  int64_t top_k;
  /* in place of top_k: one element or one a row, int32 or int64; may be NULL */
  const DLTensor* top_ks;
  /* a token stays if those ahead of it have less than this share; default 1 */
  double top_p;
  /* in place of top_p: one element or one a row, of any float dtype; may be NULL */
  const DLTensor* top_ps;
  /* a token stays if it has at least this share of the greatest probability; default 0 */
  double min_p;
  /* in place of min_p: one element or one a row, of any float dtype; may be NULL */
  const DLTensor* min_ps;
  /* top_p is a share of the whole row, and not of what top_k leaves; default false */
  int64_t joint;
} KernrtFilterLogitsArgs;
void kernrt_filter_logits_defaults(void* fields, size_t struct_size);
static inline void kernrt_filter_logits_args_init(KernrtFilterLogitsArgs* fields) {
  kernrt_filter_logits_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_filter_logits(const KernrtFilterLogitsArgs* args, void* stream);
KernrtStatus kernrt_filter_logits_scratch_size(const KernrtFilterLogitsArgs* args, int64_t* bytes);

/* Quantises a gated activation of x before it is rounded. */
typedef struct {
  size_t struct_size;
  /* [..., 2 * width], float16, bfloat16 or float32 */
  const DLTensor* x;
  /* [..., width], float8_e4m3fn, float8_e5m2 or int8; written */
  const DLTensor* out;
  /* [..., groups], float32, with any strides; without it no scale is computed, and the given one is used;
   * written; may be NULL */
  const DLTensor* out_scales;
  /* the elements of a row that share a computed scale, or 0 for all; default 0 */
  int64_t group_size;
  /* the given scale: real = stored * scale; default 1 */
  double scale;
  /* in place of the number: float32, one element; may be NULL */
  const DLTensor* scales;
  /* silu, gelu, gelu_tanh or clamped_swiglu; default "silu" */
  const char* activation;
  /* the slope of clamped_swiglu's sigmoid; default 1.702 */
  double alpha;
  /* clamped_swiglu's bound on gate, and on the magnitude of up; default 7 */
  double limit;
  /* whether gates and ups take turns, rather than fill half a row each; default false */
  int64_t interleave;
} KernrtGateAndQuantizeArgs;
void kernrt_gate_and_quantize_defaults(void* fields, size_t struct_size);
static inline void kernrt_gate_and_quantize_args_init(KernrtGateAndQuantizeArgs* fields) {
  kernrt_gate_and_quantize_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_gate_and_quantize(const KernrtGateAndQuantizeArgs* args, void* stream);
KernrtStatus kernrt_gate_and_quantize_scratch_size(const KernrtGateAndQuantizeArgs* args, int64_t* bytes);

/* out = the gated activation of linear(x, weight), which is first rounded to out's dtype. */
typedef struct {
  size_t struct_size;
  /* [..., K], of any dtype that linear takes */
  const DLTensor* x;
  /* [2 * N, K], or [2 * N, K / 8] if packed, as in linear: gates, then ups */
  const DLTensor* weight;
  /* [..., N], float16, bfloat16 or float32; written */
  const DLTensor* out;
  /* silu, gelu, gelu_tanh or clamped_swiglu; default "silu" */
  const char* activation;
  /* the slope of clamped_swiglu's sigmoid; default 1.702 */
  double alpha;
  /* clamped_swiglu's bound on gate, and on the magnitude of up; default 7 */
  double limit;
  /* whether gates and ups take turns, rather than fill half a row each; default false */
  int64_t interleave;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* [2 * N], float16, bfloat16 or float32, with any strides; may be NULL */
  const DLTensor* bias;
  /* of an 8-bit x: real = stored * scale; default 1 */
  double x_scale;
  /* in place of the number: float32, with any strides. Its axes are those of x, with one element for the last
   * or for each block of it. An axis of size 1 broadcasts, as do last axes that are left off; may be NULL */
  const DLTensor* x_scales;
  /* of an 8-bit weight; default 1 */
  double weight_scale;
  /* in place of the number: to the weight as x_scales is to x. A 4-bit weight needs it, in x's dtype; may be
   * NULL */
  const DLTensor* weight_scales;
  /* of a 4-bit weight: int8, shaped as weight_scales may be; without it, 8; may be NULL */
  const DLTensor* weight_zero;
  /* the rows of the weight that share a scale: 128 for FP8, 1 for 4 bits; default 0 */
  int64_t block_rows;
  /* the elements of a row that share a scale: 128 for FP8, a multiple of 32 for 4 bits. Both are 0 without
   * blocks; default 0 */
  int64_t block_depth;
  /* whether a row's bits must not depend on the other rows; default false */
  int64_t batch_invariant;
} KernrtGatedLinearArgs;
void kernrt_gated_linear_defaults(void* fields, size_t struct_size);
static inline void kernrt_gated_linear_args_init(KernrtGatedLinearArgs* fields) {
  kernrt_gated_linear_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_gated_linear(const KernrtGatedLinearArgs* args, void* stream);
KernrtStatus kernrt_gated_linear_scratch_size(const KernrtGatedLinearArgs* args, int64_t* bytes);

/* gate_and_quantize of linear(x, weight), which is first rounded to x's dtype, or from 8 bits to bfloat16. */
typedef struct {
  size_t struct_size;
  /* [..., K], of any dtype that linear takes */
  const DLTensor* x;
  /* [2 * N, K], or [2 * N, K / 8] if packed, as in linear: gates, then ups */
  const DLTensor* weight;
  /* [..., width], float8_e4m3fn, float8_e5m2 or int8; written */
  const DLTensor* out;
  /* [..., groups], float32, with any strides; without it no scale is computed, and the given one is used;
   * written; may be NULL */
  const DLTensor* out_scales;
  /* the elements of a row that share a computed scale, or 0 for all; default 0 */
  int64_t group_size;
  /* the given scale: real = stored * scale; default 1 */
  double scale;
  /* in place of the number: float32, one element; may be NULL */
  const DLTensor* scales;
  /* silu, gelu, gelu_tanh or clamped_swiglu; default "silu" */
  const char* activation;
  /* the slope of clamped_swiglu's sigmoid; default 1.702 */
  double alpha;
  /* clamped_swiglu's bound on gate, and on the magnitude of up; default 7 */
  double limit;
  /* whether gates and ups take turns, rather than fill half a row each; default false */
  int64_t interleave;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* [2 * N], float16, bfloat16 or float32, with any strides; may be NULL */
  const DLTensor* bias;
  /* of an 8-bit x: real = stored * scale; default 1 */
  double x_scale;
  /* in place of the number: float32, with any strides. Its axes are those of x, with one element for the last
   * or for each block of it. An axis of size 1 broadcasts, as do last axes that are left off; may be NULL */
  const DLTensor* x_scales;
  /* of an 8-bit weight; default 1 */
  double weight_scale;
  /* in place of the number: to the weight as x_scales is to x. A 4-bit weight needs it, in x's dtype; may be
   * NULL */
  const DLTensor* weight_scales;
  /* of a 4-bit weight: int8, shaped as weight_scales may be; without it, 8; may be NULL */
  const DLTensor* weight_zero;
  /* the rows of the weight that share a scale: 128 for FP8, 1 for 4 bits; default 0 */
  int64_t block_rows;
  /* the elements of a row that share a scale: 128 for FP8, a multiple of 32 for 4 bits. Both are 0 without
   * blocks; default 0 */
  int64_t block_depth;
  /* whether a row's bits must not depend on the other rows; default false */
  int64_t batch_invariant;
} KernrtGatedLinearAndQuantizeArgs;
void kernrt_gated_linear_and_quantize_defaults(void* fields, size_t struct_size);
static inline void kernrt_gated_linear_and_quantize_args_init(KernrtGatedLinearAndQuantizeArgs* fields) {
  kernrt_gated_linear_and_quantize_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_gated_linear_and_quantize(const KernrtGatedLinearAndQuantizeArgs* args, void* stream);
KernrtStatus kernrt_gated_linear_and_quantize_scratch_size(const KernrtGatedLinearAndQuantizeArgs* args, int64_t* bytes);

/* out = gelu(gate) * up, where each row of x is gate and then up. */
typedef struct {
  size_t struct_size;
  /* [..., 2 * width], float16, bfloat16 or float32 */
  const DLTensor* x;
  /* [..., width], of x's dtype; may be the gate half of x; written */
  const DLTensor* out;
  /* none for the GELU that is defined by erf, or tanh; default "none" */
  const char* approximate;
} KernrtGeluAndMulArgs;
void kernrt_gelu_and_mul_defaults(void* fields, size_t struct_size);
static inline void kernrt_gelu_and_mul_args_init(KernrtGeluAndMulArgs* fields) {
  kernrt_gelu_and_mul_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_gelu_and_mul(const KernrtGeluAndMulArgs* args, void* stream);
KernrtStatus kernrt_gelu_and_mul_scratch_size(const KernrtGeluAndMulArgs* args, int64_t* bytes);

/* out = alpha * a @ b + beta * c. Leading axes broadcast. */
typedef struct {
  size_t struct_size;
  /* [..., M, K], float16, bfloat16 or float32; either of the last two axes is dense */
  const DLTensor* a;
  /* [..., K, N], of a's dtype; either of the last two axes is dense */
  const DLTensor* b;
  /* broadcasts to out; float16, bfloat16 or float32, with any strides; may be NULL */
  const DLTensor* c;
  /* [..., M, N], float16, bfloat16 or float32, and may be c; written */
  const DLTensor* out;
  /* the factor of the product; default 1 */
  double alpha;
  /* the factor of c, which is not read if this is 0; default 0 */
  double beta;
  /* whether a is [..., K, M]; default false */
  int64_t transpose_a;
  /* whether b is [..., N, K]; default false */
  int64_t transpose_b;
  /* whether a row's bits must not depend on the other rows; default false */
  int64_t batch_invariant;
} KernrtGemmArgs;
void kernrt_gemm_defaults(void* fields, size_t struct_size);
static inline void kernrt_gemm_args_init(KernrtGemmArgs* fields) {
  kernrt_gemm_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_gemm(const KernrtGemmArgs* args, void* stream);
KernrtStatus kernrt_gemm_scratch_size(const KernrtGemmArgs* args, int64_t* bytes);

/* linear, with a weight for each group of rows. Rows that are in no group give zeros. */
typedef struct {
  size_t struct_size;
  /* [T, K], of any dtype that linear takes */
  const DLTensor* x;
  /* [W, N, K], or [W, N, K / 8] if packed, as in linear */
  const DLTensor* weights;
  /* [groups + 1], int32 or int64: where each group's rows begin */
  const DLTensor* indptr;
  /* [groups], int32 or int64: each group's weight, or -1 for none; without it, group g takes weight g; may be
   * NULL */
  const DLTensor* weight_indices;
  /* [T, N], as in linear; written */
  const DLTensor* out;
  /* [W, N] or [N], float16, bfloat16 or float32, with any strides; may be NULL */
  const DLTensor* bias;
  /* of an 8-bit x: real = stored * scale; default 1 */
  double x_scale;
  /* in place of the number: float32, with any strides. Its axes are those of x, with one element for the last
   * or for each block of it. An axis of size 1 broadcasts, as do last axes that are left off; may be NULL */
  const DLTensor* x_scales;
  /* of an 8-bit weight; default 1 */
  double weight_scale;
  /* in place of the number: to the weight as x_scales is to x. A 4-bit weight needs it, in x's dtype; may be
   * NULL */
  const DLTensor* weight_scales;
  /* of a 4-bit weight: int8, shaped as weight_scales may be; without it, 8; may be NULL */
  const DLTensor* weight_zero;
  /* the rows of the weight that share a scale: 128 for FP8, 1 for 4 bits; default 0 */
  int64_t block_rows;
  /* the elements of a row that share a scale: 128 for FP8, a multiple of 32 for 4 bits. Both are 0 without
   * blocks; default 0 */
  int64_t block_depth;
  /* whether a row's bits must not depend on the other rows; default false */
  int64_t batch_invariant;
} KernrtGroupedLinearArgs;
void kernrt_grouped_linear_defaults(void* fields, size_t struct_size);
static inline void kernrt_grouped_linear_args_init(KernrtGroupedLinearArgs* fields) {
  kernrt_grouped_linear_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_grouped_linear(const KernrtGroupedLinearArgs* args, void* stream);
KernrtStatus kernrt_grouped_linear_scratch_size(const KernrtGroupedLinearArgs* args, int64_t* bytes);

/* Finds each request's length: (pages - 1) * page_size + last_page_len, or 0 with no pages. Each array is
 * int32 or int64. */
typedef struct {
  size_t struct_size;
  /* [batch + 1], where each request's pages begin */
  const DLTensor* page_indptr;
  /* [batch], from 1 to page_size */
  const DLTensor* last_page_len;
  /* [batch], and may be last_page_len; written */
  const DLTensor* out;
  /* the tokens on a page, which must be set; default 0 */
  int64_t page_size;
} KernrtKvLensFromPagesArgs;
void kernrt_kv_lens_from_pages_defaults(void* fields, size_t struct_size);
static inline void kernrt_kv_lens_from_pages_args_init(KernrtKvLensFromPagesArgs* fields) {
  kernrt_kv_lens_from_pages_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_kv_lens_from_pages(const KernrtKvLensFromPagesArgs* args, void* stream);
KernrtStatus kernrt_kv_lens_from_pages_scratch_size(const KernrtKvLensFromPagesArgs* args, int64_t* bytes);

/* out = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias, along the last axis. */
typedef struct {
  size_t struct_size;
  /* [..., width], float16, bfloat16 or float32 */
  const DLTensor* x;
  /* [width], of x's dtype or float32 */
  const DLTensor* weight;
  /* like weight; may be NULL */
  const DLTensor* bias;
  /* like x, and may be x; written */
  const DLTensor* out;
  /* added to the variance; default 1e-05 */
  double eps;
} KernrtLayernormArgs;
void kernrt_layernorm_defaults(void* fields, size_t struct_size);
static inline void kernrt_layernorm_args_init(KernrtLayernormArgs* fields) {
  kernrt_layernorm_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_layernorm(const KernrtLayernormArgs* args, void* stream);
KernrtStatus kernrt_layernorm_scratch_size(const KernrtLayernormArgs* args, int64_t* bytes);

/* out = x @ weight.T + bias, after scales have dequantised both. */
typedef struct {
  size_t struct_size;
  /* [..., K]: float16, bfloat16, float32, float8_e4m3fn, float8_e5m2 or int8 */
  const DLTensor* x;
  /* [N, K], or [B, N, K] for x of [..., B, M, K]. It has x's dtype, or the other FP8 type. Beside a 16-bit x
   * it may be int32, with K / 8 words of packed 4-bit values */
  const DLTensor* weight;
  /* [..., N], float16, bfloat16 or float32; or int32, the plain sums of int8; written */
  const DLTensor* out;
  /* [N] or [B, N], float16, bfloat16 or float32, with any strides; may be NULL */
  const DLTensor* bias;
  /* of an 8-bit x: real = stored * scale; default 1 */
  double x_scale;
  /* in place of the number: float32, with any strides. Its axes are those of x, with one element for the last
   * or for each block of it. An axis of size 1 broadcasts, as do last axes that are left off; may be NULL */
  const DLTensor* x_scales;
  /* of an 8-bit weight; default 1 */
  double weight_scale;
  /* in place of the number: to the weight as x_scales is to x. A 4-bit weight needs it, in x's dtype; may be
   * NULL */
  const DLTensor* weight_scales;
  /* of a 4-bit weight: int8, shaped as weight_scales may be; without it, 8; may be NULL */
  const DLTensor* weight_zero;
  /* the rows of the weight that share a scale: 128 for FP8, 1 for 4 bits; default 0 */
  int64_t block_rows;
  /* the elements of a row that share a scale: 128 for FP8, a multiple of 32 for 4 bits. Both are 0 without
   * blocks; default 0 */
  int64_t block_depth;
  /* whether a row's bits must not depend on the other rows; default false */
  int64_t batch_invariant;
  /* that of the product which follows, of any dtype and shape. It changes no result, but a part may be drawn
   * into the cache; may be NULL */
  const DLTensor* next_weight;
} KernrtLinearArgs;
void kernrt_linear_defaults(void* fields, size_t struct_size);
static inline void kernrt_linear_args_init(KernrtLinearArgs* fields) {
  kernrt_linear_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_linear(const KernrtLinearArgs* args, void* stream);
KernrtStatus kernrt_linear_scratch_size(const KernrtLinearArgs* args, int64_t* bytes);

/* Finds each new token's request, position and slot, or -1 for padding. Each array is int32 or int64. */
typedef struct {
  size_t struct_size;
  /* [batch], with the new tokens */
  const DLTensor* kv_lens;
  /* [batch, max_pages], or [entries] with page_indptr */
  const DLTensor* page_table;
  /* [batch + 1], where each request's tokens begin; without it, each has one; may be NULL */
  const DLTensor* qo_indptr;
  /* [batch + 1], where each request's entries begin; may be NULL */
  const DLTensor* page_indptr;
  /* [max_tokens]; written */
  const DLTensor* requests;
  /* [max_tokens]; written */
  const DLTensor* positions;
  /* [max_tokens]: page * page_size + offset; written */
  const DLTensor* slots;
  /* the tokens on a page, which must be set; default 0 */
  int64_t page_size;
} KernrtLocateTokensArgs;
void kernrt_locate_tokens_defaults(void* fields, size_t struct_size);
static inline void kernrt_locate_tokens_args_init(KernrtLocateTokensArgs* fields) {
  kernrt_locate_tokens_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_locate_tokens(const KernrtLocateTokensArgs* args, void* stream);
KernrtStatus kernrt_locate_tokens_scratch_size(const KernrtLocateTokensArgs* args, int64_t* bytes);

/* Merges a stack of attention states, of disjoint sets of keys, into that of their union. */
typedef struct {
  size_t struct_size;
  /* [..., dim], float16, bfloat16 or float32, with the states along axis */
  const DLTensor* out_a;
  /* [...], float32: the natural log-sum-exp, or -inf for no keys */
  const DLTensor* lse_a;
  /* like out_a, without axis; written */
  const DLTensor* out;
  /* like lse_a, without axis; written; may be NULL */
  const DLTensor* lse;
  /* an axis of lse_a; a negative one counts from its end; default 0 */
  int64_t axis;
} KernrtMergeStackedStatesArgs;
void kernrt_merge_stacked_states_defaults(void* fields, size_t struct_size);
static inline void kernrt_merge_stacked_states_args_init(KernrtMergeStackedStatesArgs* fields) {
  kernrt_merge_stacked_states_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_merge_stacked_states(const KernrtMergeStackedStatesArgs* args, void* stream);
KernrtStatus kernrt_merge_stacked_states_scratch_size(const KernrtMergeStackedStatesArgs* args, int64_t* bytes);

/* Merges the attention states of two disjoint sets of keys into that of their union. */
typedef struct {
  size_t struct_size;
  /* [..., dim], float16, bfloat16 or float32 */
  const DLTensor* out_a;
  /* [...], float32: the natural log-sum-exp, or -inf for no keys */
  const DLTensor* lse_a;
  /* like out_a */
  const DLTensor* out_b;
  /* like lse_a */
  const DLTensor* lse_b;
  /* like out_a, and may be out_a or out_b; written */
  const DLTensor* out;
  /* like lse_a, and may be lse_a or lse_b; written */
  const DLTensor* lse;
} KernrtMergeStatesArgs;
void kernrt_merge_states_defaults(void* fields, size_t struct_size);
static inline void kernrt_merge_states_args_init(KernrtMergeStatesArgs* fields) {
  kernrt_merge_states_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_merge_states(const KernrtMergeStatesArgs* args, void* stream);
KernrtStatus kernrt_merge_states_scratch_size(const KernrtMergeStatesArgs* args, int64_t* bytes);

/* What stays the same from step to step in multi-head latent attention. */
typedef struct {
  size_t struct_size;
  /* on this shard, 1 to 128; default 0 */
  int64_t num_heads;
  /* of the queries and the output: float16 or bfloat16; on the CPU also float32; default "bfloat16" */
  const char* dtype;
  /* multiplies the scores; must be set; default 0 */
  double sm_scale;
  /* of the cache: an FP8 type, or empty for dtype; default "" */
  const char* kv_dtype;
  /* a query sees the keys up to its own, counted from the request's end; default true */
  int64_t causal;
  /* a token's bits do not depend on the batch, or on how its request was chunked; default false */
  int64_t batch_invariant;
} KernrtMlaConfig;
void kernrt_mla_config_defaults(void* fields, size_t struct_size);
static inline void kernrt_mla_config_init(KernrtMlaConfig* fields) {
  kernrt_mla_config_defaults(fields, sizeof *fields);
}

/* One layer's multi-head latent attention over a planned batch. */
typedef struct {
  size_t struct_size;
  /* [tokens, num_heads, 512], with the keys' up-projection absorbed */
  const DLTensor* q_nope;
  /* [tokens, num_heads, 64], rotated */
  const DLTensor* q_pe;
  /* [pages, page_size, 576], or with pe_cache the first 512 of those channels */
  const DLTensor* cache;
  /* [pages, page_size, 64], of cache's dtype; may be NULL */
  const DLTensor* pe_cache;
  /* int32 or int64 [batch, max_pages], or [entries] with page_indptr */
  const DLTensor* page_table;
  /* int32 or int64 [batch + 1]; may be NULL */
  const DLTensor* page_indptr;
  /* like q_nope; written */
  const DLTensor* out;
  /* float32 [tokens, num_heads]: the natural log-sum-exp of the scores; written; may be NULL */
  const DLTensor* lse;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* real = stored * scale; default 1 */
  double kv_scale;
  /* in place of the number: float32, one element; may be NULL */
  const DLTensor* kv_scales;
} KernrtMlaRunArgs;
void kernrt_mla_run_defaults(void* fields, size_t struct_size);
static inline void kernrt_mla_run_args_init(KernrtMlaRunArgs* fields) {
  kernrt_mla_run_defaults(fields, sizeof *fields);
}

/* out = the sum, over each token's choices, of weight * down(the gated activation of gate_up(x)). */
typedef struct {
  size_t struct_size;
  /* [tokens, H], float16, bfloat16 or float32 */
  const DLTensor* x;
  /* [tokens, top_k], int32 or int64, with any strides: each choice's expert, or -1 for none */
  const DLTensor* expert_ids;
  /* [tokens, top_k], float16, bfloat16 or float32, with any strides */
  const DLTensor* expert_weights;
  /* [E, 2 * I, H], of the dtype of x or float8_e4m3fn; E is 1 to 512 */
  const DLTensor* gate_up;
  /* [E, H, I], of the dtype of gate_up */
  const DLTensor* down;
  /* like x, and may be x; written */
  const DLTensor* out;
  /* of FP8 weights: float32, one for each block, with any strides; may be NULL */
  const DLTensor* gate_up_scale;
  /* likewise; may be NULL */
  const DLTensor* down_scale;
  /* the rows of a weight that share a scale: 128 for FP8, or else 0; default 0 */
  int64_t block_rows;
  /* the elements of a row that share a scale: the same; default 0 */
  int64_t block_depth;
  /* [E, 2 * I], float16, bfloat16 or float32, with any strides; may be NULL */
  const DLTensor* gate_up_bias;
  /* [E, H], likewise; may be NULL */
  const DLTensor* down_bias;
  /* silu, gelu, gelu_tanh or clamped_swiglu; default "silu" */
  const char* activation;
  /* the slope of clamped_swiglu's sigmoid; default 1.702 */
  double alpha;
  /* clamped_swiglu's bound on gate, and on the magnitude of up; default 7 */
  double limit;
  /* whether gates and ups take turns, rather than fill half a row each; default false */
  int64_t interleave;
  /* [all experts], int32 or int64: the local expert for each id, or -1 to skip its choices; may be NULL */
  const DLTensor* expert_map;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* whether a row's bits must not depend on the other rows; default false */
  int64_t batch_invariant;
} KernrtMoeArgs;
void kernrt_moe_defaults(void* fields, size_t struct_size);
static inline void kernrt_moe_args_init(KernrtMoeArgs* fields) {
  kernrt_moe_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_moe(const KernrtMoeArgs* args, void* stream);
KernrtStatus kernrt_moe_scratch_size(const KernrtMoeArgs* args, int64_t* bytes);

/* out[token] = the sum of weight * rows[position] over the token's choices, in fp32. */
typedef struct {
  size_t struct_size;
  /* [rows, width], float16, bfloat16 or float32 */
  const DLTensor* rows;
  /* [tokens, top_k], int32 or int64, with any strides: each choice's row, or -1 to add nothing */
  const DLTensor* positions;
  /* [tokens, top_k], float16, bfloat16 or float32, with any strides; without it, 1; may be NULL */
  const DLTensor* weights;
  /* [tokens, width], of the dtype of rows; written */
  const DLTensor* out;
} KernrtMoeCombineArgs;
void kernrt_moe_combine_defaults(void* fields, size_t struct_size);
static inline void kernrt_moe_combine_args_init(KernrtMoeCombineArgs* fields) {
  kernrt_moe_combine_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_moe_combine(const KernrtMoeCombineArgs* args, void* stream);
KernrtStatus kernrt_moe_combine_scratch_size(const KernrtMoeCombineArgs* args, int64_t* bytes);

/* out[row] = x[order[row] / top_k], or zeros where order is -1. */
typedef struct {
  size_t struct_size;
  /* [tokens, width], of any dtype and with any strides */
  const DLTensor* x;
  /* [rows], int32 or int64, as moe_sort gives it */
  const DLTensor* order;
  /* the choices of each token; default 0 */
  int64_t top_k;
  /* [rows, width], of the dtype of x and with any strides; written */
  const DLTensor* out;
} KernrtMoePermuteArgs;
void kernrt_moe_permute_defaults(void* fields, size_t struct_size);
static inline void kernrt_moe_permute_args_init(KernrtMoePermuteArgs* fields) {
  kernrt_moe_permute_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_moe_permute(const KernrtMoePermuteArgs* args, void* stream);
KernrtStatus kernrt_moe_permute_scratch_size(const KernrtMoePermuteArgs* args, int64_t* bytes);

/* Chooses each token's top_k experts, best first and with the lower id first among equals. */
typedef struct {
  size_t struct_size;
  /* [..., experts], float16, bfloat16 or float32; up to 512 experts */
  const DLTensor* logits;
  /* [..., top_k], float32: the scores, without the bias; written */
  const DLTensor* weights;
  /* [..., top_k], int32: distinct and in range, whatever the logits; written */
  const DLTensor* ids;
  /* softmax or sigmoid; default "softmax" */
  const char* scoring;
  /* divide the weights by their sum; default false */
  int64_t renormalize;
  /* float32, float16 or bfloat16 [experts]: added to the scores, for choosing only; may be NULL */
  const DLTensor* bias;
  /* equal runs of experts, ranked by the sum of their two best; default 1 */
  int64_t num_groups;
  /* how many of the best groups the experts are chosen from; default 1 */
  int64_t top_groups;
  /* multiplies the weights last; default 1 */
  double scale;
} KernrtMoeRouteArgs;
void kernrt_moe_route_defaults(void* fields, size_t struct_size);
static inline void kernrt_moe_route_args_init(KernrtMoeRouteArgs* fields) {
  kernrt_moe_route_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_moe_route(const KernrtMoeRouteArgs* args, void* stream);
KernrtStatus kernrt_moe_route_scratch_size(const KernrtMoeRouteArgs* args, int64_t* bytes);

/* Sorts the tokens' choices by expert, in a stable order, and pads each expert's rows to blocks. */
typedef struct {
  size_t struct_size;
  /* [tokens, top_k], int32 or int64, with any strides: each choice's expert, or -1 for none */
  const DLTensor* expert_ids;
  /* 1 to 512; with expert_map, the local ones; default 0 */
  int64_t num_experts;
  /* [num_experts + 1], int32: where each expert's rows begin; written */
  const DLTensor* indptr;
  /* [blocks * block], int32: each row's token * top_k + choice, or -1 for padding. With n = tokens * top_k,
   * blocks is (n + min(n, num_experts) * (block - 1)) / block, rounded down; written */
  const DLTensor* order;
  /* [tokens, top_k], int32: each choice's row, or -1 if it is skipped; written */
  const DLTensor* positions;
  /* [blocks], int32: each block's expert, or -1; written */
  const DLTensor* block_experts;
  /* each expert's rows are padded to a multiple of this; default 1 */
  int64_t block;
  /* [all experts], int32 or int64: the local expert for each id, or -1 to skip its choices; may be NULL */
  const DLTensor* expert_map;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
} KernrtMoeSortArgs;
void kernrt_moe_sort_defaults(void* fields, size_t struct_size);
static inline void kernrt_moe_sort_args_init(KernrtMoeSortArgs* fields) {
  kernrt_moe_sort_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_moe_sort(const KernrtMoeSortArgs* args, void* stream);
KernrtStatus kernrt_moe_sort_scratch_size(const KernrtMoeSortArgs* args, int64_t* bytes);

/* Packs 4-bit weights eight to a word, in the layout that linear takes. */
typedef struct {
  size_t struct_size;
  /* [..., N, K], uint8 from 0 to 15; K is a multiple of 32 */
  const DLTensor* values;
  /* [..., N, K / 8], int32; written */
  const DLTensor* out;
} KernrtPackInt4Args;
void kernrt_pack_int4_defaults(void* fields, size_t struct_size);
static inline void kernrt_pack_int4_args_init(KernrtPackInt4Args* fields) {
  kernrt_pack_int4_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_pack_int4(const KernrtPackInt4Args* args, void* stream);
KernrtStatus kernrt_pack_int4_scratch_size(const KernrtPackInt4Args* args, int64_t* bytes);

/* Packs the last axis eight elements to a byte, with a 1 for each that is not 0, and pads with zeros. */
typedef struct {
  size_t struct_size;
  /* [..., length], bool, int8 or uint8 */
  const DLTensor* x;
  /* [..., ceil(length / 8)], uint8; written */
  const DLTensor* out;
  /* big puts a byte's first element in its highest bit, and little in its lowest; default "big" */
  const char* bitorder;
} KernrtPackbitsArgs;
void kernrt_packbits_defaults(void* fields, size_t struct_size);
static inline void kernrt_packbits_args_init(KernrtPackbitsArgs* fields) {
  kernrt_packbits_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_packbits(const KernrtPackbitsArgs* args, void* stream);
KernrtStatus kernrt_packbits_scratch_size(const KernrtPackbitsArgs* args, int64_t* bytes);

/* Bounds on every batch that a plan will hold. Its size and its launches depend on these alone. */
typedef struct {
  size_t struct_size;
  /* the most requests; default 0 */
  int64_t batch_size;
  /* the most rows of q; -1 for one query in each request; default -1 */
  int64_t max_tokens;
  /* the most queries in one request; -1 promises nothing; default -1 */
  int64_t max_qo_len;
  /* the most keys in one request; -1 promises nothing; default -1 */
  int64_t max_kv_len;
  /* the levels of shared prefixes that every update will give; default 0 */
  int64_t prefix_levels;
  /* the most groups in a level; -1 for batch_size; default -1 */
  int64_t max_prefix_groups;
  /* the height of a block of a sparse pattern; 0 for no pattern; default 0 */
  int64_t block_queries;
  /* its width; default 0 */
  int64_t block_keys;
  /* the most rows of blocks in all requests together; default 0 */
  int64_t max_block_rows;
  /* the most entries of block_indices; default 0 */
  int64_t max_blocks;
} KernrtPlanCapacity;
void kernrt_plan_capacity_defaults(void* fields, size_t struct_size);
static inline void kernrt_plan_capacity_init(KernrtPlanCapacity* fields) {
  kernrt_plan_capacity_defaults(fields, sizeof *fields);
}

/* One layer's attention over a planned batch. */
typedef struct {
  size_t struct_size;
  /* [tokens, num_qo_heads, head_dim] */
  const DLTensor* q;
  /* [pages, page_size, num_kv_heads, head_dim], or with no page_table [keys, num_kv_heads, head_dim] in
   * request order; the layout HND puts the head axis before the one of tokens */
  const DLTensor* k;
  /* like k, with a last axis of head_dim_v */
  const DLTensor* v;
  /* int32 or int64 [batch, max_pages], or [entries] with page_indptr; may be NULL */
  const DLTensor* page_table;
  /* int32 or int64 [batch + 1]; may be NULL */
  const DLTensor* page_indptr;
  /* like q, with the last axis of v, and 16-bit where q is FP8; written */
  const DLTensor* out;
  /* float32 [tokens, num_qo_heads]: the natural log-sum-exp of the scores; written; may be NULL */
  const DLTensor* lse;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* bool [tokens, width], or uint8 with eight keys to a byte from the lowest bit: which of its request's last
   * keys a token sees; may be NULL */
  const DLTensor* mask;
  /* the keys in a row of a packed mask; -1 for all its bits; default -1 */
  int64_t mask_width;
  /* float32, float16 or bfloat16 [num_qo_heads]: a score that joins the softmax, with no value; may be
   * NULL */
  const DLTensor* sinks;
  /* float32 [num_qo_heads], in place of the standard slopes; may be NULL */
  const DLTensor* alibi_slopes;
  /* real = stored * scale; default 1 */
  double q_scale;
  /* in place of the number: float32, one element or one for each head; may be NULL */
  const DLTensor* q_scales;
  /* real = stored * scale; default 1 */
  double k_scale;
  /* in place of the number: float32, one element or one for each head; may be NULL */
  const DLTensor* k_scales;
  /* real = stored * scale; default 1 */
  double v_scale;
  /* in place of the number: float32, one element or one for each head; may be NULL */
  const DLTensor* v_scales;
} KernrtPlanRunArgs;
void kernrt_plan_run_defaults(void* fields, size_t struct_size);
static inline void kernrt_plan_run_args_init(KernrtPlanRunArgs* fields) {
  kernrt_plan_run_defaults(fields, sizeof *fields);
}

/* The lengths of one step, on the plan's device. */
typedef struct {
  size_t struct_size;
  /* int32 or int64 [batch]: each request's keys, the new ones included */
  const DLTensor* kv_lens;
  /* int32 or int64 [batch + 1]: rows of q; without it, one each; may be NULL */
  const DLTensor* qo_indptr;
  /* int32 or int64 [groups + 1] or [levels, groups + 1]: the requests of each group; may be NULL */
  const DLTensor* prefix_indptr;
  /* int32 or int64 [groups] or [levels, groups]: the leading keys that a group shares; may be NULL */
  const DLTensor* prefix_lens;
  /* int32 or int64 [rows + 1]: the entries of block_indices for each row of blocks, request after request;
   * may be NULL */
  const DLTensor* block_indptr;
  /* int32 or int64 [entries]: the columns of blocks that a row sees, ascending; may be NULL */
  const DLTensor* block_indices;
} KernrtPlanUpdateArgs;
void kernrt_plan_update_defaults(void* fields, size_t struct_size);
static inline void kernrt_plan_update_args_init(KernrtPlanUpdateArgs* fields) {
  kernrt_plan_update_defaults(fields, sizeof *fields);
}

/* out = x / scale, in 8 bits. The scale is given, or computed for each row or each group of a row. */
typedef struct {
  size_t struct_size;
  /* [..., width], float16, bfloat16 or float32 */
  const DLTensor* x;
  /* [..., width], float8_e4m3fn, float8_e5m2 or int8; written */
  const DLTensor* out;
  /* [..., groups], float32, with any strides; without it no scale is computed, and the given one is used;
   * written; may be NULL */
  const DLTensor* out_scales;
  /* the elements of a row that share a computed scale, or 0 for all; default 0 */
  int64_t group_size;
  /* the given scale: real = stored * scale; default 1 */
  double scale;
  /* in place of the number: float32, one element; may be NULL */
  const DLTensor* scales;
} KernrtQuantizeArgs;
void kernrt_quantize_defaults(void* fields, size_t struct_size);
static inline void kernrt_quantize_args_init(KernrtQuantizeArgs* fields) {
  kernrt_quantize_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_quantize(const KernrtQuantizeArgs* args, void* stream);
KernrtStatus kernrt_quantize_scratch_size(const KernrtQuantizeArgs* args, int64_t* bytes);

/* out = x / scale, in 8 bits, with one scale that is computed for all of x. */
typedef struct {
  size_t struct_size;
  /* [..., width], float16, bfloat16 or float32 */
  const DLTensor* x;
  /* [..., width], float8_e4m3fn, float8_e5m2 or int8; written */
  const DLTensor* out;
  /* float32, one element; written */
  const DLTensor* out_scales;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
} KernrtQuantizePerTensorArgs;
void kernrt_quantize_per_tensor_defaults(void* fields, size_t struct_size);
static inline void kernrt_quantize_per_tensor_args_init(KernrtQuantizePerTensorArgs* fields) {
  kernrt_quantize_per_tensor_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_quantize_per_tensor(const KernrtQuantizePerTensorArgs* args, void* stream);
KernrtStatus kernrt_quantize_per_tensor_scratch_size(const KernrtQuantizePerTensorArgs* args, int64_t* bytes);

/* Scales the probabilities that stay to a sum of 1, and zeroes the others. */
typedef struct {
  size_t struct_size;
  /* [..., vocabulary], float16, bfloat16 or float32 */
  const DLTensor* probs;
  /* the shape of probs, of any float dtype; written */
  const DLTensor* out;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* how many tokens stay, or 0 or less for all; default 0 */
  int64_t top_k;
  /* in place of top_k: one element or one a row, int32 or int64; may be NULL */
  const DLTensor* top_ks;
  /* a token stays if those ahead of it have less than this share; default 1 */
  double top_p;
  /* in place of top_p: one element or one a row, of any float dtype; may be NULL */
  const DLTensor* top_ps;
  /* a token stays if it has at least this share of the greatest probability; default 0 */
  double min_p;
  /* in place of min_p: one element or one a row, of any float dtype; may be NULL */
  const DLTensor* min_ps;
  /* top_p is a share of the whole row, and not of what top_k leaves; default false */
  int64_t joint;
} KernrtRenormalizeArgs;
void kernrt_renormalize_defaults(void* fields, size_t struct_size);
static inline void kernrt_renormalize_args_init(KernrtRenormalizeArgs* fields) {
  kernrt_renormalize_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_renormalize(const KernrtRenormalizeArgs* args, void* stream);
KernrtStatus kernrt_renormalize_scratch_size(const KernrtRenormalizeArgs* args, int64_t* bytes);

/* Turns a layer of an AWQ checkpoint into what linear takes. A group is a multiple of 32 along K. */
typedef struct {
  size_t struct_size;
  /* [..., K, N / 8], int32 */
  const DLTensor* qweight;
  /* [..., groups, N], float16 or bfloat16 */
  const DLTensor* scales;
  /* [..., groups, N / 8], int32 */
  const DLTensor* qzeros;
  /* [..., N, K / 8], int32; written */
  const DLTensor* weight;
  /* [..., N, groups], of the dtype of scales; written */
  const DLTensor* weight_scale;
  /* [..., N, groups], int8; written */
  const DLTensor* weight_zero;
} KernrtRepackAwqArgs;
void kernrt_repack_awq_defaults(void* fields, size_t struct_size);
static inline void kernrt_repack_awq_args_init(KernrtRepackAwqArgs* fields) {
  kernrt_repack_awq_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_repack_awq(const KernrtRepackAwqArgs* args, void* stream);
KernrtStatus kernrt_repack_awq_scratch_size(const KernrtRepackAwqArgs* args, int64_t* bytes);

/* Turns a layer of a GPTQ checkpoint into what linear takes. A group is a multiple of 32 along K. */
typedef struct {
  size_t struct_size;
  /* [..., K / 8, N], int32 */
  const DLTensor* qweight;
  /* [..., groups, N], float16 or bfloat16 */
  const DLTensor* scales;
  /* [..., groups, N / 8], int32 */
  const DLTensor* qzeros;
  /* [K], int32 or int64: packed column k is the checkpoint's order[k]; may be NULL */
  const DLTensor* order;
  /* [..., N, K / 8], int32; written */
  const DLTensor* weight;
  /* [..., N, groups], of the dtype of scales; written */
  const DLTensor* weight_scale;
  /* [..., N, groups], int8; written */
  const DLTensor* weight_zero;
  /* added to each stored zero point, modulo 16: 1, or 0 for gptq_v2; default 1 */
  int64_t zero_offset;
} KernrtRepackGptqArgs;
void kernrt_repack_gptq_defaults(void* fields, size_t struct_size);
static inline void kernrt_repack_gptq_args_init(KernrtRepackGptqArgs* fields) {
  kernrt_repack_gptq_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_repack_gptq(const KernrtRepackGptqArgs* args, void* stream);
KernrtStatus kernrt_repack_gptq_scratch_size(const KernrtRepackGptqArgs* args, int64_t* bytes);

/* out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset), along the last axis. */
typedef struct {
  size_t struct_size;
  /* [..., width], float16, bfloat16 or float32 */
  const DLTensor* x;
  /* [width], of x's dtype */
  const DLTensor* weight;
  /* like x, and may be x; written */
  const DLTensor* out;
  /* added to the mean square; default 1e-06 */
  double eps;
  /* added to the weight, in fp32; Gemma's is 1; default 0 */
  double weight_offset;
} KernrtRmsnormArgs;
void kernrt_rmsnorm_defaults(void* fields, size_t struct_size);
static inline void kernrt_rmsnorm_args_init(KernrtRmsnormArgs* fields) {
  kernrt_rmsnorm_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_rmsnorm(const KernrtRmsnormArgs* args, void* stream);
KernrtStatus kernrt_rmsnorm_scratch_size(const KernrtRmsnormArgs* args, int64_t* bytes);

/* Quantises the rmsnorm of x before it is rounded. */
typedef struct {
  size_t struct_size;
  /* [..., width], float16, bfloat16 or float32 */
  const DLTensor* x;
  /* [width], of x's dtype */
  const DLTensor* weight;
  /* [..., width], float8_e4m3fn, float8_e5m2 or int8; written */
  const DLTensor* out;
  /* [..., groups], float32, with any strides; without it no scale is computed, and the given one is used;
   * written; may be NULL */
  const DLTensor* out_scales;
  /* the elements of a row that share a computed scale, or 0 for all; default 0 */
  int64_t group_size;
  /* the given scale: real = stored * scale; default 1 */
  double scale;
  /* in place of the number: float32, one element; may be NULL */
  const DLTensor* scales;
  /* added to the mean square; default 1e-06 */
  double eps;
  /* added to the weight, in fp32; Gemma's is 1; default 0 */
  double weight_offset;
} KernrtRmsnormAndQuantizeArgs;
void kernrt_rmsnorm_and_quantize_defaults(void* fields, size_t struct_size);
static inline void kernrt_rmsnorm_and_quantize_args_init(KernrtRmsnormAndQuantizeArgs* fields) {
  kernrt_rmsnorm_and_quantize_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_rmsnorm_and_quantize(const KernrtRmsnormAndQuantizeArgs* args, void* stream);
KernrtStatus kernrt_rmsnorm_and_quantize_scratch_size(const KernrtRmsnormAndQuantizeArgs* args, int64_t* bytes);

/* Rotates pair i of each head's channels by the angle position * theta^(-2 i / rotary_dim). */
typedef struct {
  size_t struct_size;
  /* [..., heads, dim], float16, bfloat16 or float32; updated */
  const DLTensor* q;
  /* [..., kv_heads, dim], of q's dtype; updated; may be NULL */
  const DLTensor* k;
  /* [...], int32 or int64; a token at -1 is not rotated */
  const DLTensor* positions;
  /* [positions, rotary_dim] of any float dtype, cosines then sines, in place of theta; may be NULL */
  const DLTensor* cos_sin;
  /* the base of the frequencies; default 10000 */
  double theta;
  /* how many leading channels rotate; -1 is the width of cos_sin, or else dim; default -1 */
  int64_t rotary_dim;
  /* pair channels 2 i and 2 i + 1, and not i and i + rotary_dim / 2; default false */
  int64_t interleave;
  /* divides the frequencies; default 1 */
  double rope_scale;
  /* for Llama 3.1's frequencies, the length that a pair's turns are counted over; -1 scales all alike;
   * default -1 */
  int64_t original_context;
  /* a pair with fewer turns than this is scaled in full; default 1 */
  double low_freq_factor;
  /* a pair with more turns than this is not scaled; default 4 */
  double high_freq_factor;
} KernrtRopeArgs;
void kernrt_rope_defaults(void* fields, size_t struct_size);
static inline void kernrt_rope_args_init(KernrtRopeArgs* fields) {
  kernrt_rope_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_rope(const KernrtRopeArgs* args, void* stream);
KernrtStatus kernrt_rope_scratch_size(const KernrtRopeArgs* args, int64_t* bytes);

/* In one pass: an optional RMSNorm of each head of q and k, rope, and append_kv. */
typedef struct {
  size_t struct_size;
  /* [..., heads, dim], float16, bfloat16 or float32; updated */
  const DLTensor* q;
  /* [..., kv_heads, dim], of q's dtype */
  const DLTensor* k;
  /* [..., kv_heads, dim_v], of q's dtype */
  const DLTensor* v;
  /* [...], int32 or int64; a token at -1 is not rotated */
  const DLTensor* positions;
  /* [positions, rotary_dim] of any float dtype, cosines then sines, in place of theta; may be NULL */
  const DLTensor* cos_sin;
  /* the base of the frequencies; default 10000 */
  double theta;
  /* how many leading channels rotate; -1 is the width of cos_sin, or else dim; default -1 */
  int64_t rotary_dim;
  /* pair channels 2 i and 2 i + 1, and not i and i + rotary_dim / 2; default false */
  int64_t interleave;
  /* divides the frequencies; default 1 */
  double rope_scale;
  /* for Llama 3.1's frequencies, the length that a pair's turns are counted over; -1 scales all alike;
   * default -1 */
  int64_t original_context;
  /* a pair with fewer turns than this is scaled in full; default 1 */
  double low_freq_factor;
  /* a pair with more turns than this is not scaled; default 4 */
  double high_freq_factor;
  /* [pages, page_size, heads, dim], of k's dtype, float8_e4m3fn or float8_e5m2; updated */
  const DLTensor* k_cache;
  /* [pages, page_size, heads, dim_v], of k_cache's dtype; updated */
  const DLTensor* v_cache;
  /* [...], int32 or int64: page * page_size + offset, or -1 to skip the token */
  const DLTensor* slots;
  /* NHD, or HND for caches of [pages, heads, page_size, dim]; default "NHD" */
  const char* layout;
  /* real = stored * scale; default 1 */
  double k_scale;
  /* in place of the number: float32, one element or one for each head; may be NULL */
  const DLTensor* k_scales;
  /* real = stored * scale; default 1 */
  double v_scale;
  /* in place of the number: float32, one element or one for each head; may be NULL */
  const DLTensor* v_scales;
  /* [dim], of q's dtype: the RMSNorm of each head of q comes first; may be NULL */
  const DLTensor* q_weight;
  /* the same for k; may be NULL */
  const DLTensor* k_weight;
  /* added to the mean square; default 1e-06 */
  double eps;
  /* added to the weights, in fp32; Gemma's is 1; default 0 */
  double weight_offset;
} KernrtRopeAndAppendArgs;
void kernrt_rope_and_append_defaults(void* fields, size_t struct_size);
static inline void kernrt_rope_and_append_args_init(KernrtRopeAndAppendArgs* fields) {
  kernrt_rope_and_append_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_rope_and_append(const KernrtRopeAndAppendArgs* args, void* stream);
KernrtStatus kernrt_rope_and_append_scratch_size(const KernrtRopeAndAppendArgs* args, int64_t* bytes);

/* As rope_and_append, from one array that holds the heads of q, k and v and is only read. */
typedef struct {
  size_t struct_size;
  /* [..., heads + 2 * kv_heads, dim], float16, bfloat16 or float32 */
  const DLTensor* qkv;
  /* [..., heads, dim], of qkv's dtype: the new q; written */
  const DLTensor* out;
  /* [...], int32 or int64; a token at -1 is not rotated */
  const DLTensor* positions;
  /* [positions, rotary_dim] of any float dtype, cosines then sines, in place of theta; may be NULL */
  const DLTensor* cos_sin;
  /* the base of the frequencies; default 10000 */
  double theta;
  /* how many leading channels rotate; -1 is the width of cos_sin, or else dim; default -1 */
  int64_t rotary_dim;
  /* pair channels 2 i and 2 i + 1, and not i and i + rotary_dim / 2; default false */
  int64_t interleave;
  /* divides the frequencies; default 1 */
  double rope_scale;
  /* for Llama 3.1's frequencies, the length that a pair's turns are counted over; -1 scales all alike;
   * default -1 */
  int64_t original_context;
  /* a pair with fewer turns than this is scaled in full; default 1 */
  double low_freq_factor;
  /* a pair with more turns than this is not scaled; default 4 */
  double high_freq_factor;
  /* [pages, page_size, heads, dim], of k's dtype, float8_e4m3fn or float8_e5m2; updated */
  const DLTensor* k_cache;
  /* [pages, page_size, heads, dim_v], of k_cache's dtype; updated */
  const DLTensor* v_cache;
  /* [...], int32 or int64: page * page_size + offset, or -1 to skip the token */
  const DLTensor* slots;
  /* NHD, or HND for caches of [pages, heads, page_size, dim]; default "NHD" */
  const char* layout;
  /* real = stored * scale; default 1 */
  double k_scale;
  /* in place of the number: float32, one element or one for each head; may be NULL */
  const DLTensor* k_scales;
  /* real = stored * scale; default 1 */
  double v_scale;
  /* in place of the number: float32, one element or one for each head; may be NULL */
  const DLTensor* v_scales;
  /* [dim], of q's dtype: the RMSNorm of each head of q comes first; may be NULL */
  const DLTensor* q_weight;
  /* the same for k; may be NULL */
  const DLTensor* k_weight;
  /* added to the mean square; default 1e-06 */
  double eps;
  /* added to the weights, in fp32; Gemma's is 1; default 0 */
  double weight_offset;
} KernrtRopeAndAppendQkvArgs;
void kernrt_rope_and_append_qkv_defaults(void* fields, size_t struct_size);
static inline void kernrt_rope_and_append_qkv_args_init(KernrtRopeAndAppendQkvArgs* fields) {
  kernrt_rope_and_append_qkv_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_rope_and_append_qkv(const KernrtRopeAndAppendQkvArgs* args, void* stream);
KernrtStatus kernrt_rope_and_append_qkv_scratch_size(const KernrtRopeAndAppendQkvArgs* args, int64_t* bytes);

/* Draws a token from each row's softmax, after its filters, or -1 if all are NaN or -inf. */
typedef struct {
  size_t struct_size;
  /* [..., vocabulary], float16, bfloat16 or float32 */
  const DLTensor* logits;
  /* [...], or the shape of indices; int32; written */
  const DLTensor* out;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* any 64 bits; a seed that rows share is mixed with the row's number; default 0 */
  int64_t seed;
  /* in place of seed: one element or one a row, of 32- or 64-bit integers; may be NULL */
  const DLTensor* seeds;
  /* any 64 bits; advance it for each draw with the same seed; default 0 */
  int64_t offset;
  /* in place of offset: one element or one a row, of 32- or 64-bit integers; may be NULL */
  const DLTensor* offsets;
  /* 0 leaves only the greatest; default 1 */
  double temperature;
  /* in place of temperature: one element or one a row, of any float dtype; may be NULL */
  const DLTensor* temperatures;
  /* how many tokens stay, or 0 or less for all; default 0 */
  int64_t top_k;
  /* in place of top_k: one element or one a row, int32 or int64; may be NULL */
  const DLTensor* top_ks;
  /* a token stays if those ahead of it have less than this share; default 1 */
  double top_p;
  /* in place of top_p: one element or one a row, of any float dtype; may be NULL */
  const DLTensor* top_ps;
  /* a token stays if it has at least this share of the greatest probability; default 0 */
  double min_p;
  /* in place of min_p: one element or one a row, of any float dtype; may be NULL */
  const DLTensor* min_ps;
  /* top_p is a share of the whole row, and not of what top_k leaves; default false */
  int64_t joint;
  /* the rows hold probabilities, which need not sum to 1; default false */
  int64_t from_probs;
  /* for each draw, the number of its row, or -1; int32 or int64; may be NULL */
  const DLTensor* indices;
  /* like out, float32: the token's log-probability before the filters; written; may be NULL */
  const DLTensor* logprobs;
} KernrtSampleArgs;
void kernrt_sample_defaults(void* fields, size_t struct_size);
static inline void kernrt_sample_args_init(KernrtSampleArgs* fields) {
  kernrt_sample_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_sample(const KernrtSampleArgs* args, void* stream);
KernrtStatus kernrt_sample_scratch_size(const KernrtSampleArgs* args, int64_t* bytes);

/* As packbits, for segments of one array. Each starts on a byte of its own. */
typedef struct {
  size_t struct_size;
  /* [length], bool, int8 or uint8 */
  const DLTensor* x;
  /* [segments + 1], int32 or int64: where each segment begins in x */
  const DLTensor* indptr;
  /* uint8, at least [(length + 7 * segments) / 8]; zero after the last segment; written */
  const DLTensor* out;
  /* [segments + 1], int32 or int64: where each segment begins in out; written */
  const DLTensor* out_indptr;
  /* big puts a byte's first element in its highest bit, and little in its lowest; default "big" */
  const char* bitorder;
} KernrtSegmentPackbitsArgs;
void kernrt_segment_packbits_defaults(void* fields, size_t struct_size);
static inline void kernrt_segment_packbits_args_init(KernrtSegmentPackbitsArgs* fields) {
  kernrt_segment_packbits_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_segment_packbits(const KernrtSegmentPackbitsArgs* args, void* stream);
KernrtStatus kernrt_segment_packbits_scratch_size(const KernrtSegmentPackbitsArgs* args, int64_t* bytes);

/* out = silu(gate) * up, where each row of x is gate and then up. */
typedef struct {
  size_t struct_size;
  /* [..., 2 * width], float16, bfloat16 or float32 */
  const DLTensor* x;
  /* [..., width], of x's dtype; may be the gate half of x; written */
  const DLTensor* out;
} KernrtSiluAndMulArgs;
void kernrt_silu_and_mul_defaults(void* fields, size_t struct_size);
static inline void kernrt_silu_and_mul_args_init(KernrtSiluAndMulArgs* fields) {
  kernrt_silu_and_mul_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_silu_and_mul(const KernrtSiluAndMulArgs* args, void* stream);
KernrtStatus kernrt_silu_and_mul_scratch_size(const KernrtSiluAndMulArgs* args, int64_t* bytes);

/* The probabilities that sample draws with: the softmax over the tokens that stay, and zeros. */
typedef struct {
  size_t struct_size;
  /* [..., vocabulary], float16, bfloat16 or float32 */
  const DLTensor* logits;
  /* the shape of logits, of any float dtype; written */
  const DLTensor* out;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* 0 leaves only the greatest; default 1 */
  double temperature;
  /* in place of temperature: one element or one a row, of any float dtype; may be NULL */
  const DLTensor* temperatures;
  /* how many tokens stay, or 0 or less for all; default 0 */
  int64_t top_k;
  /* in place of top_k: one element or one a row, int32 or int64; may be NULL */
  const DLTensor* top_ks;
  /* a token stays if those ahead of it have less than this share; default 1 */
  double top_p;
  /* in place of top_p: one element or one a row, of any float dtype; may be NULL */
  const DLTensor* top_ps;
  /* a token stays if it has at least this share of the greatest probability; default 0 */
  double min_p;
  /* in place of min_p: one element or one a row, of any float dtype; may be NULL */
  const DLTensor* min_ps;
  /* top_p is a share of the whole row, and not of what top_k leaves; default false */
  int64_t joint;
} KernrtSoftmaxArgs;
void kernrt_softmax_defaults(void* fields, size_t struct_size);
static inline void kernrt_softmax_args_init(KernrtSoftmaxArgs* fields) {
  kernrt_softmax_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_softmax(const KernrtSoftmaxArgs* args, void* stream);
KernrtStatus kernrt_softmax_scratch_size(const KernrtSoftmaxArgs* args, int64_t* bytes);

/* The k greatest of each row, in falling order and with the lower id first among equals. */
typedef struct {
  size_t struct_size;
  /* [..., vocabulary], float16, bfloat16 or float32 */
  const DLTensor* x;
  /* [..., k], of the dtype of x; -inf where ids is -1; written */
  const DLTensor* values;
  /* [..., k], int32; -1 once only NaN and -inf remain; written */
  const DLTensor* ids;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
} KernrtTopKArgs;
void kernrt_top_k_defaults(void* fields, size_t struct_size);
static inline void kernrt_top_k_args_init(KernrtTopKArgs* fields) {
  kernrt_top_k_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_top_k(const KernrtTopKArgs* args, void* stream);
KernrtStatus kernrt_top_k_scratch_size(const KernrtTopKArgs* args, int64_t* bytes);

/* Accepts a prefix of each request's drafts and draws one more token, so that all follow the target's
 * distribution. Each array of indices is int32 or int64. */
typedef struct {
  size_t struct_size;
  /* [batch, drafts + 1, vocabulary], float16, bfloat16 or float32 */
  const DLTensor* target_probs;
  /* [batch, drafts, vocabulary], of the same dtype; without it, the drafts are deterministic; may be NULL */
  const DLTensor* draft_probs;
  /* [batch, drafts]; -1 ends a chain */
  const DLTensor* draft_ids;
  /* [batch, drafts + 1]: the accepted drafts, one more token, then -1; written */
  const DLTensor* tokens;
  /* [batch], the number of accepted drafts; written */
  const DLTensor* accepted;
  /* [batch]: accepted, plus the other drafts that pass a fresh test; written; may be NULL */
  const DLTensor* passed;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* any 64 bits; a seed that rows share is mixed with the row's number; default 0 */
  int64_t seed;
  /* in place of seed: one element or one a row, of 32- or 64-bit integers; may be NULL */
  const DLTensor* seeds;
  /* any 64 bits; advance it for each draw with the same seed; default 0 */
  int64_t offset;
  /* in place of offset: one element or one a row, of 32- or 64-bit integers; may be NULL */
  const DLTensor* offsets;
} KernrtVerifyChainArgs;
void kernrt_verify_chain_defaults(void* fields, size_t struct_size);
static inline void kernrt_verify_chain_args_init(KernrtVerifyChainArgs* fields) {
  kernrt_verify_chain_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_verify_chain(const KernrtVerifyChainArgs* args, void* stream);
KernrtStatus kernrt_verify_chain_scratch_size(const KernrtVerifyChainArgs* args, int64_t* bytes);

/* Accepts a path down each request's tree of drafts, and adds one more token. Each array of indices is int32
 * or int64. */
typedef struct {
  size_t struct_size;
  /* what follows each node: ids [batch, nodes], which take no options, or probabilities [batch, nodes,
   * vocabulary] of float16, bfloat16 or float32 */
  const DLTensor* target;
  /* [batch, nodes]: an earlier node, or -1 for the root and for padding */
  const DLTensor* parents;
  /* [batch, nodes]; the root's is unused, and -1 is never accepted */
  const DLTensor* draft_ids;
  /* [batch, max_depth + 1]: the accepted drafts, one more token, then -1; written */
  const DLTensor* tokens;
  /* [batch], the number of accepted drafts; written */
  const DLTensor* accepted;
  /* [batch, max_depth + 1]: the root, the accepted nodes, then -1; written */
  const DLTensor* path;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* any 64 bits; a seed that rows share is mixed with the row's number; default 0 */
  int64_t seed;
  /* in place of seed: one element or one a row, of 32- or 64-bit integers; may be NULL */
  const DLTensor* seeds;
  /* any 64 bits; advance it for each draw with the same seed; default 0 */
  int64_t offset;
  /* in place of offset: one element or one a row, of 32- or 64-bit integers; may be NULL */
  const DLTensor* offsets;
  /* 0 to 1; a child this probable always passes; default 1 */
  double threshold_single;
  /* 0 to 1; divides the running sum of siblings' probabilities; default 1 */
  double threshold_acc;
} KernrtVerifyTreeArgs;
void kernrt_verify_tree_defaults(void* fields, size_t struct_size);
static inline void kernrt_verify_tree_args_init(KernrtVerifyTreeArgs* fields) {
  kernrt_verify_tree_defaults(fields, sizeof *fields);
}
KernrtStatus kernrt_verify_tree(const KernrtVerifyTreeArgs* args, void* stream);
KernrtStatus kernrt_verify_tree_scratch_size(const KernrtVerifyTreeArgs* args, int64_t* bytes);

/* END GENERATED */
/* clang-format on */

/* The configuration of attention or of MLA. Immutable, so any threads may share it. */
typedef struct KernrtAttention KernrtAttention;

KernrtStatus kernrt_attention_create(const KernrtAttentionConfig* config, KernrtAttention** attention);
KernrtStatus kernrt_mla_create(const KernrtMlaConfig* config, KernrtAttention** attention);
void kernrt_attention_destroy(KernrtAttention* attention);

/* A configuration, a capacity and a workspace. It may outlive its KernrtAttention. All that changes from step
 * to step is in the workspace, so updates and runs are ordered by their streams and can be captured. */
typedef struct KernrtPlan KernrtPlan;

KernrtStatus kernrt_plan_workspace_size(const KernrtAttention* attention, const KernrtPlanCapacity* capacity,
                                        int64_t* bytes);

/* `workspace` is uint8 [bytes], aligned to 16, on the device that will run the plan. Its memory stays the
 * caller's and must outlive the plan; the DLTensor itself need not. */
KernrtStatus kernrt_plan_create(const KernrtAttention* attention, const KernrtPlanCapacity* capacity,
                                const DLTensor* workspace, KernrtPlan** plan);
void kernrt_plan_destroy(KernrtPlan* plan);

/* Schedules a step: one kernel, which writes the workspace. */
KernrtStatus kernrt_plan_update(const KernrtPlan* plan, const KernrtPlanUpdateArgs* lengths, void* stream);

/* Only reads the workspace. Runs that may overlap in time need separate scratch. */
KernrtStatus kernrt_plan_run(const KernrtPlan* plan, const KernrtPlanRunArgs* args, void* stream);
/* The same, for a plan of kernrt_mla_create's configuration. */
KernrtStatus kernrt_mla_run(const KernrtPlan* plan, const KernrtMlaRunArgs* args, void* stream);
/* For either. */
KernrtStatus kernrt_plan_run_scratch_size(const KernrtPlan* plan, int64_t* bytes);

/* One rank's end of an all-reduce within a machine. Its calls must not overlap in time, and all ranks must
 * make the same calls in the same order. */
typedef struct KernrtAllReduce KernrtAllReduce;

/* Fills `all` with the `bytes` of every rank's `own`, in the order of the ranks. Returns 0 if it could. */
typedef int (*KernrtAllGather)(void* context, const void* own, void* all, size_t bytes);

/* Every rank calls it. It calls `all_gather` up to twice, allocates the memory that the ranks share, and
 * fails on all ranks if any cannot reach the others. */
KernrtStatus kernrt_all_reduce_create(const KernrtAllReduceConfig* config, KernrtAllGather all_gather,
                                      void* context, KernrtAllReduce** all_reduce);
/* Waits for the GPU. No graph that holds one of its calls may be launched afterwards. */
void kernrt_all_reduce_destroy(KernrtAllReduce* all_reduce);

KernrtStatus kernrt_all_reduce_sum(KernrtAllReduce* all_reduce, const KernrtAllReduceSumArgs* args,
                                   void* stream);
KernrtStatus kernrt_all_reduce_sum_and_add_rmsnorm(KernrtAllReduce* all_reduce,
                                                   const KernrtAllReduceSumAndAddRmsnormArgs* args,
                                                   void* stream);
/* Fails if a finished call found a rank absent or out of step. Such a call gives NaN on a GPU. It does not
 * wait. */
KernrtStatus kernrt_all_reduce_check(const KernrtAllReduce* all_reduce);

#ifdef __cplusplus
}
#endif

#endif /* KERNRT_KERNRT_H_ */
