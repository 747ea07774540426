// Attention's exports: planning, running, the one-request form, and the handles that C keeps them in.
#include "ffi/ops/attention_checks.h"
#include "ffi/runtime/export.h"

namespace kernrt::ffi {
namespace {

using attention::Schedule;
using attention::Scratch;

AttentionSpec parse_config(std::string_view text) {
  AttentionConfig config;
  declaration_of<AttentionConfig>().read_text(text, &config);
  return config.checked();
}

// What makes a workspace a plan. TVM-FFI callers pass it with every call; in C the handle holds it.
struct PlanIdentity {
  std::string_view config = "";
  PlanCapacity capacity;
  const AttentionSpec* from_handle = nullptr;

  void declare(Declaration& op) const {
    op.option("config", config, "the fields of attention_config, as name=value,name=value").not_in_c_struct();
    op.option("batch_size", capacity.batch_size, "").not_in_c_struct();
    op.option("max_tokens", capacity.max_tokens, "").not_in_c_struct();
    op.option("max_qo_len", capacity.max_qo_len, "").not_in_c_struct();
    op.option("max_kv_len", capacity.max_kv_len, "").not_in_c_struct();
  }

  AttentionSpec spec() const {
    return from_handle ? *from_handle : with_capacity(parse_config(config), capacity);
  }
};

struct PlanUpdate {
  static constexpr const char* kName = "plan_update";
  Tensor kv_lens, qo_indptr, plan;
  PlanIdentity identity;

  void declare(Declaration& op) const {
    op.doc("The lengths of one step, on the plan's device.");
    op.input("kv_lens", kv_lens, "int32 or int64 [batch]: each request's keys, the new ones included");
    op.input("qo_indptr", qo_indptr, "int32 or int64 [batch + 1]: rows of q; without it, one each")
        .optional();
    op.output("plan", plan, "uint8 [bytes]").not_in_c_struct();
    identity.declare(op);
  }

  void run(Call& call) const {
    const AttentionSpec spec = identity.spec();
    plan.expect_bytes(workspace_bytes(spec));
    attention::PlanParams params = plan_params(spec, kv_lens, qo_indptr, call);
    params.schedule = Schedule(plan.data(), params.shape, params.config);
    call.launch(params);
  }
};

constexpr const char* kQueryDoc = "[tokens, num_qo_heads, head_dim]";
constexpr const char* kLseDoc = "float32 [tokens, num_qo_heads]: the natural log-sum-exp of the scores";

struct PlanRun {
  static constexpr const char* kName = "plan_run";
  AttentionTensors tensors;
  Tensor scratch, plan;
  PlanIdentity identity;

  void declare(Declaration& op) const {
    op.doc("One layer's attention over a planned batch.");
    op.input("q", tensors.q, kQueryDoc);
    op.input(
        "k", tensors.k,
        "[pages, page_size, num_kv_heads, head_dim], or with no page_table [keys, num_kv_heads, head_dim] in "
        "request order; the layout HND puts the head axis before the one of tokens");
    op.input("v", tensors.v, "like k, with a last axis of head_dim_v");
    op.input("page_table", tensors.page_table,
             "int32 or int64 [batch, max_pages], or [entries] with page_indptr")
        .optional();
    op.input("page_indptr", tensors.page_indptr, "int32 or int64 [batch + 1]").optional();
    op.output("out", tensors.out, "like q, with the last axis of v");
    op.output("lse", tensors.lse, kLseDoc).optional();
    op.scratch(scratch);
    op.input("plan", plan, "uint8 [bytes]").not_in_c_struct();
    identity.declare(op);
  }

  void run(Call& call) const {
    const AttentionSpec spec = identity.spec();
    plan.expect_bytes(workspace_bytes(spec));
    attention::RunParams params = run_params(spec, tensors, call);
    params.schedule = Schedule(plan.data(), params.shape, params.config);
    params.scratch = Scratch(call.take_scratch(scratch, scratch_bytes(spec)), params.shape, params.config);
    if (call.checks_values()) check_planned_values(params, plan, tensors, call);
    call.launch(params);
  }
};

struct SingleAttention {
  static constexpr const char* kName = "attention";
  AttentionTensors tensors;
  Tensor scratch;
  AttentionConfig options;

  void declare(Declaration& op) const {
    op.doc("Attention for one request, with no plan to make.");
    op.input("q", tensors.q, kQueryDoc);
    op.input("k", tensors.k, "[keys, num_kv_heads, head_dim], or for HND [num_kv_heads, keys, head_dim]");
    op.input("v", tensors.v, "like k, with a last axis of head_dim_v");
    op.output("out", tensors.out, "like q, with the last axis of v");
    op.output("lse", tensors.lse, kLseDoc).optional();
    op.scratch(scratch);
    op.option("causal", options.causal, "a query sees the keys up to its own, counted from the end");
    op.option("sm_scale", options.sm_scale, "multiplies the scores; 0 for 1 / sqrt(head_dim)");
    op.option("layout", options.layout, "NHD or HND");
  }

  void run(Call& call) const {
    const Tensor &q = tensors.q, &k = tensors.k;
    const bool head_major = is_head_major(options.layout);
    q.expect_ndim(3, kQueryDoc);
    k.expect_ndim(3, head_major ? "[num_kv_heads, keys, head_dim]" : "[keys, num_kv_heads, head_dim]");
    const int64_t keys = k.size(head_major);
    require(keys <= attention::kMaxKvLen, "k has ", keys, " keys, expected at most ", attention::kMaxKvLen);
    AttentionConfig config = options;
    config.num_qo_heads = q.size(1);
    config.num_kv_heads = k.size(!head_major);
    config.head_dim = q.size(2);
    config.head_dim_v = config.head_dim == 192 && tensors.v.ndim() == 3 ? tensors.v.size(2) : 0;
    AttentionSpec spec =
        with_capacity(config.checked(), {.batch_size = 1, .max_tokens = q.size(0), .max_kv_len = keys});
    spec.shape.dtype = q.float_type();

    attention::RunParams params = run_params(spec, tensors, call);
    const int64_t plan_bytes = round_up(workspace_bytes(spec), 256);
    auto* memory = static_cast<char*>(call.take_scratch(scratch, plan_bytes + scratch_bytes(spec)));
    if (call.is_dry_run()) return;
    params.schedule = Schedule(memory, params.shape, params.config);
    params.scratch = Scratch(memory + plan_bytes, params.shape, params.config);
    call.launch(attention::PlanParams{params.shape, params.config, params.schedule, /*batch=*/1});
    call.launch(params);
  }
};

// Checks a configuration, and returns "fixed per_request per_token": a workspace's bytes are linear in those.
int workspace_terms(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny* result) {
  return guarded_for_ffi("Attention", [&] {
    require(count == 1, "got ", count, " arguments, expected the configuration");
    const attention::WorkspaceSize size(parse_config(text_from(values[0], "config")).shape);
    return_text(std::to_string(size.fixed) + " " + std::to_string(size.per_request) + " " +
                    std::to_string(size.per_token),
                result);
  });
}

struct PlanHandle {
  AttentionSpec spec;
  DLTensor workspace;
  int64_t bytes;

  template <class Method>
  Method bind(const void* args) const {
    Method method{.plan = Tensor(&workspace, "plan"), .identity = {.from_handle = &spec}};
    return from_c_struct(args, method);
  }
};

template <class T>
T& given(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL");
  return *pointer;
}

}  // namespace

KERNRT_EXPORTED int kernrt_attention_create(const void* config, void** attention) {
  return guarded_for_c("attention_create", [&] {
    given(attention, "attention") = nullptr;
    *attention = new AttentionSpec(from_c_struct<AttentionConfig>(config).checked());
  });
}

KERNRT_EXPORTED void kernrt_attention_destroy(void* attention) {
  delete static_cast<AttentionSpec*>(attention);
}

KERNRT_EXPORTED int kernrt_plan_workspace_size(const AttentionSpec* attention, const void* capacity,
                                               int64_t* bytes) {
  return guarded_for_c("plan_workspace_size", [&] {
    store_size(
        workspace_bytes(with_capacity(given(attention, "attention"), from_c_struct<PlanCapacity>(capacity))),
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
    memory.expect_bytes(workspace_bytes(spec));
    auto* handle = new PlanHandle{spec, *workspace, workspace_bytes(spec)};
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
KERNRT_EXPORT_FUNCTION(attention_workspace_terms, kernrt::ffi::workspace_terms);
