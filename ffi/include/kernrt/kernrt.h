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
  KERNRT_RUNTIME_ERROR = 3, /* CUDA failed, or the build has no kernels for the GPU */
} KernrtStatus;

/* The message of this thread's last failed call. Valid until its next failed call. */
const char* kernrt_last_error(void);

const char* kernrt_version(void);

/* clang-format off */
/* BEGIN GENERATED: ffi/generate_header.py writes this part from the ops' declarations. */

/* Attention for one request, with no plan to make. */
typedef struct {
  size_t struct_size;
  /* [tokens, num_qo_heads, head_dim] */
  const DLTensor* q;
  /* [keys, num_kv_heads, head_dim], or for HND [num_kv_heads, keys, head_dim] */
  const DLTensor* k;
  /* like k */
  const DLTensor* v;
  /* like q; written */
  const DLTensor* out;
  /* float32 [tokens, num_qo_heads]: the natural log-sum-exp of the scores; written; may be NULL */
  const DLTensor* lse;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
  /* a query sees the keys up to its own, counted from the end; default false */
  int64_t causal;
  /* multiplies the scores; 0 for 1 / sqrt(head_dim); default 0 */
  double sm_scale;
  /* NHD or HND; default "NHD" */
  const char* layout;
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
  /* 64, 128 or 256; default 0 */
  int64_t head_dim;
  /* float16 or bfloat16; on the CPU also float32; default "bfloat16" */
  const char* dtype;
  /* a query sees the keys up to its own, counted from the request's end; default false */
  int64_t causal;
  /* multiplies the scores; 0 for 1 / sqrt(head_dim); default 0 */
  double sm_scale;
  /* NHD or HND: the order of the token and head axes of k and v; default "NHD" */
  const char* layout;
} KernrtAttentionConfig;
void kernrt_attention_config_defaults(void* fields, size_t struct_size);
static inline void kernrt_attention_config_init(KernrtAttentionConfig* fields) {
  kernrt_attention_config_defaults(fields, sizeof *fields);
}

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
  /* like k */
  const DLTensor* v;
  /* int32 or int64 [batch, max_pages], or [entries] with page_indptr; may be NULL */
  const DLTensor* page_table;
  /* int32 or int64 [batch + 1]; may be NULL */
  const DLTensor* page_indptr;
  /* like q; written */
  const DLTensor* out;
  /* float32 [tokens, num_qo_heads]: the natural log-sum-exp of the scores; written; may be NULL */
  const DLTensor* lse;
  /* uint8 [bytes], of the queried size; may be dirty; may be NULL */
  const DLTensor* scratch;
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
} KernrtPlanUpdateArgs;
void kernrt_plan_update_defaults(void* fields, size_t struct_size);
static inline void kernrt_plan_update_args_init(KernrtPlanUpdateArgs* fields) {
  kernrt_plan_update_defaults(fields, sizeof *fields);
}

/* END GENERATED */
/* clang-format on */

/* Attention's configuration. Immutable, so any threads may share it. */
typedef struct KernrtAttention KernrtAttention;

KernrtStatus kernrt_attention_create(const KernrtAttentionConfig* config, KernrtAttention** attention);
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
KernrtStatus kernrt_plan_run_scratch_size(const KernrtPlan* plan, int64_t* bytes);

#ifdef __cplusplus
}
#endif

#endif /* KERNRT_KERNRT_H_ */
