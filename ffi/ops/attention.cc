// Attention's exports: planning, running, the one-request form, and the handles that C keeps them in.
#include "ffi/ops/attention_plan.h"
#include "ffi/ops/plan_run.h"

namespace kernrt::ffi {
namespace {

struct PlanUpdate {
  static constexpr const char* kName = "plan_update";
  PlanInputs inputs;
  Tensor plan;
  PlanIdentity identity;

  void declare(Declaration& op) const {
    op.doc("The lengths of one step, on the plan's device.");
    inputs.declare_lengths(op);
    op.output("plan", plan, "uint8 [bytes]").not_in_c_struct();
    identity.declare(op);
    inputs.declare_options(op);
  }

  void run(Call& call) const {
    const AttentionSpec spec = identity.spec();
    plan.expect_bytes(spec.bytes());
    launch_planner(spec, inputs, plan.data(), call);
  }
};

struct SingleAttention {
  static constexpr const char* kName = "attention";
  RunInputs inputs;
  Tensor scratch;
  AttentionConfig options;
  int64_t block_queries = 0, block_keys = 0;
  BlockPattern blocks;

  void declare(Declaration& op) const {
    op.doc("Attention for one request, with no plan to make.");
    op.input("q", inputs.q, kQueryDoc);
    op.input("k", inputs.k, "[keys, num_kv_heads, head_dim], or for HND [num_kv_heads, keys, head_dim]");
    op.input("v", inputs.v, "like k, with a last axis of head_dim_v");
    op.output("out", inputs.out, "like q, with the last axis of v, and 16-bit where q is FP8");
    op.output("lse", inputs.lse, kLseDoc).optional();
    op.scratch(scratch);
    inputs.options.declare(op);
    options.declare_options(op);
    op.option("block_queries", block_queries, "the height of a block of a sparse pattern; 0 for no pattern");
    op.option("block_keys", block_keys, "its width");
    blocks.declare(op);
  }

  void run(Call& call) const {
    inputs.q.expect_ndim(3, kQueryDoc);
    for (const Tensor* tensor : {&inputs.k, &inputs.v})
      tensor->expect_ndim(
          3, is_head_major(options.layout) ? "[num_kv_heads, keys, dim]" : "[keys, num_kv_heads, dim]");
    const AttentionSpec spec = with_capacity(config().checked(), capacity());
    attention::RunParams params = run_params(spec, inputs, call);
    const int64_t plan_bytes = round_up(spec.bytes(), 256);
    auto* memory = static_cast<char*>(call.take_scratch(scratch, plan_bytes + scratch_bytes(spec)));
    launch_planner(spec, {.blocks = blocks}, memory, call);
    if (!call.is_dry_run()) launch_parts(spec, params, memory, memory + plan_bytes, call);
  }

 private:
  AttentionConfig config() const {
    const Tensor &q = inputs.q, &k = inputs.k;
    AttentionConfig config = options;
    config.num_qo_heads = q.size(1);
    config.num_kv_heads = k.size(!is_head_major(options.layout));
    config.head_dim = q.size(2);
    config.head_dim_v = inputs.v.size(2);
    // A dtype that does not fit is left out here, and then refused under its tensor's name.
    const DType dtype = q.stored_type();
    config.dtype = name_of(dtype);
    if (!is_fp8(dtype) && is_fp8(k.stored_type())) config.kv_dtype = name_of(k.stored_type());
    if (is_fp8(dtype) && inputs.out.float_type() == DType::kFloat16) config.out_dtype = "float16";
    return config;
  }

  PlanCapacity capacity() const {
    const int32_t keys = bounded("the number of keys in k", inputs.k.size(is_head_major(options.layout)), 0,
                                 attention::kMaxKvLen);
    PlanCapacity capacity{.batch_size = 1,
                          .max_tokens = inputs.q.size(0),
                          .max_kv_len = keys,
                          .block_queries = block_queries,
                          .block_keys = block_keys};
    if (blocks.indptr || blocks.indices) {
      capacity.max_block_rows = blocks.checked_rows();
      capacity.max_blocks = blocks.indices.size(0);
    }
    return capacity;
  }
};

}  // namespace

KERNRT_EXPORTED int kernrt_attention_create(const void* config, void** attention) {
  return create_attention<AttentionConfig>("attention_create", config, attention);
}

KERNRT_EXPORTED void kernrt_attention_destroy(void* attention) {
  delete static_cast<AttentionSpec*>(attention);
}

KERNRT_EXPORTED int kernrt_plan_workspace_size(const AttentionSpec* attention, const void* capacity,
                                               int64_t* bytes) {
  return guarded_for_c("plan_workspace_size", [&] {
    store_size(with_capacity(given(attention, "attention"), from_c_struct<PlanCapacity>(capacity)).bytes(),
               bytes);
  });
}

KERNRT_EXPORTED int kernrt_plan_create(const AttentionSpec* attention, const void* capacity,
                                       const DLTensor* workspace, void** plan) {
  return guarded_for_c("plan_create", [&] {
    given(plan, "plan") = nullptr;
    const AttentionSpec spec =
        with_capacity(given(attention, "attention"), from_c_struct<PlanCapacity>(capacity));
    const Tensor memory(&given(workspace, "workspace"), "workspace");
    check_description(memory);
    memory.expect_bytes(spec.bytes());
    auto* handle = new PlanHandle{spec, *workspace, spec.bytes()};
    handle->workspace.shape = &handle->bytes;
    handle->workspace.strides = nullptr;
    *plan = handle;
  });
}

KERNRT_EXPORTED void kernrt_plan_destroy(void* plan) { delete static_cast<PlanHandle*>(plan); }

KERNRT_EXPORTED int kernrt_plan_update(const void* plan, const void* args, void* stream) {
  return guarded_for_c("plan_update", [&] {
    run_on_stream(given(static_cast<const PlanHandle*>(plan), "plan").bind<PlanUpdate>(args), stream);
  });
}

KERNRT_EXPORTED int kernrt_plan_run(const void* plan, const void* args, void* stream) {
  return guarded_for_c("plan_run", [&] {
    run_on_stream(given(static_cast<const PlanHandle*>(plan), "plan").bind<PlanRun>(args), stream);
  });
}

KERNRT_EXPORTED int kernrt_plan_run_scratch_size(const void* plan, int64_t* bytes) {
  return guarded_for_c("plan_run_scratch_size", [&] {
    store_size(scratch_bytes(given(static_cast<const PlanHandle*>(plan), "plan").spec), bytes);
  });
}

}  // namespace kernrt::ffi

KERNRT_EXPORT_RECORD(attention_config, kernrt::ffi::AttentionConfig);
KERNRT_EXPORT_RECORD(plan_capacity, kernrt::ffi::PlanCapacity);
KERNRT_EXPORT_METHOD(plan_update, kernrt::ffi::PlanUpdate);
KERNRT_EXPORT_METHOD(plan_run, kernrt::ffi::PlanRun);
KERNRT_EXPORT_OP(attention, kernrt::ffi::SingleAttention);
KERNRT_EXPORT_FUNCTION(attention_workspace_terms, kernrt::ffi::workspace_terms<kernrt::ffi::AttentionConfig>);
