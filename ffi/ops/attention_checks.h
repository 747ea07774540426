// Checks attention's configuration, bounds and tensors, and turns them into the kernels' params.
#pragma once

#include "ffi/runtime/call.h"
#include "kernels/attention/params.h"

namespace kernrt::ffi {

// A checked configuration. The bounds in `shape` are filled in by with_capacity.
struct AttentionSpec {
  attention::Shape shape;
  attention::Overrides overrides;
  bool head_major;
  double sm_scale;
};

struct AttentionConfig {
  static constexpr const char* kName = "attention_config";
  int64_t num_qo_heads = 0, num_kv_heads = 0, head_dim = 0, head_dim_v = 0;
  std::string_view dtype = "bfloat16", layout = "NHD";
  bool causal = false;
  double sm_scale = 0;
  int64_t ctas = 0, heads_per_cta = 0, min_share = 0, cluster = 0, portable = 0, sm_bytes_per_ns = 0;

  void declare(Declaration& record) const;
  AttentionSpec checked() const;
};

struct PlanCapacity {
  static constexpr const char* kName = "plan_capacity";
  int64_t batch_size = 0, max_tokens = -1, max_qo_len = -1, max_kv_len = -1;

  void declare(Declaration& record) const;
};

AttentionSpec with_capacity(AttentionSpec spec, const PlanCapacity& capacity);

int64_t workspace_bytes(const AttentionSpec& spec);
int64_t scratch_bytes(const AttentionSpec& spec);

struct AttentionTensors {
  Tensor q, k, v, page_table, page_indptr, out, lse;
};

// Each leaves `schedule` and `scratch` for the caller to fill in.
attention::PlanParams plan_params(const AttentionSpec& spec, const Tensor& kv_lens, const Tensor& qo_indptr,
                                  Call& call);
attention::RunParams run_params(const AttentionSpec& spec, const AttentionTensors& tensors, const Call& call);

// For call.checks_values(): that the plan was made for this run, and that q and the page table cover it.
void check_planned_values(const attention::RunParams& params, const Tensor& plan,
                          const AttentionTensors& tensors, Call& call);

}  // namespace kernrt::ffi
