// The op that runs one layer's attention on a plan. A variant's op extends it.
#pragma once

#include "ffi/ops/attention_handles.h"
#include "ffi/ops/attention_run.h"

namespace kernrt::ffi {

inline constexpr const char* kQueryDoc = "[tokens, num_qo_heads, head_dim]";
inline constexpr const char* kLseDoc =
    "float32 [tokens, num_qo_heads]: the natural log-sum-exp of the scores";

struct PlanRun {
  static constexpr const char* kName = "plan_run";
  RunInputs inputs;
  Tensor scratch, plan;
  PlanIdentity identity;

  void declare(Declaration& op) const {
    op.doc("One layer's attention over a planned batch.");
    op.input("q", inputs.q, kQueryDoc);
    op.input(
        "k", inputs.k,
        "[pages, page_size, num_kv_heads, head_dim], or with no page_table [keys, num_kv_heads, head_dim] in "
        "request order; the layout HND puts the head axis before the one of tokens");
    op.input("v", inputs.v, "like k, with a last axis of head_dim_v");
    op.input("page_table", inputs.page_table,
             "int32 or int64 [batch, max_pages], or [entries] with page_indptr")
        .optional();
    op.input("page_indptr", inputs.page_indptr, "int32 or int64 [batch + 1]").optional();
    op.output("out", inputs.out, "like q, with the last axis of v, and 16-bit where q is FP8");
    op.output("lse", inputs.lse, kLseDoc).optional();
    op.scratch(scratch);
    op.input("plan", plan, "uint8 [bytes]").not_in_c_struct();
    identity.declare(op);
    inputs.options.declare(op);
  }

  // Fills in what all parts of the plan share, and returns the scratch.
  void* check(const AttentionSpec& spec, Call& call, attention::RunParams& params) const {
    require(!spec.is_latent(), "plan was made for MLA, which mla_run takes; expected one for attention");
    plan.expect_bytes(spec.bytes());
    params = run_params(spec, inputs, call);
    void* memory = call.take_scratch(scratch, scratch_bytes(spec));
    if (call.checks_values()) check_planned_values(spec, params, plan, inputs, call);
    return memory;
  }

  void run(Call& call) const {
    const AttentionSpec spec = identity.spec();
    require(!spec.variant, "plan was made for a variant, which only its own op runs");
    attention::RunParams params;
    void* memory = check(spec, call, params);
    launch_parts(spec, params, plan.data(), memory, call);
  }
};

}  // namespace kernrt::ffi
