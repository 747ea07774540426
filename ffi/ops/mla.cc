// Multi-head latent attention's exports. Planning, and the handles that C keeps, are attention's.
#include "ffi/ops/attention_handles.h"
#include "ffi/ops/attention_run.h"
#include "ffi/ops/mla_cache.h"

namespace kernrt::ffi {
namespace {

struct MlaRun {
  static constexpr const char* kName = "mla_run";
  Tensor q_nope, q_pe, page_table, page_indptr, out, lse;
  LatentCache paged;
  Tensor scratch, plan;
  PlanIdentity identity;

  void declare(Declaration& op) const {
    op.doc("One layer's multi-head latent attention over a planned batch.");
    op.input("q_nope", q_nope, "[tokens, num_heads, 512], with the keys' up-projection absorbed");
    op.input("q_pe", q_pe, "[tokens, num_heads, 64], rotated");
    op.input("cache", paged.cache, LatentCache::kDoc);
    op.input("pe_cache", paged.pe_cache, LatentCache::kPeDoc).optional();
    op.input("page_table", page_table, "int32 or int64 [batch, max_pages], or [entries] with page_indptr");
    op.input("page_indptr", page_indptr, "int32 or int64 [batch + 1]").optional();
    op.output("out", out, "like q_nope");
    op.output("lse", lse, "float32 [tokens, num_heads]: the natural log-sum-exp of the scores").optional();
    op.scratch(scratch);
    op.input("plan", plan, "uint8 [bytes]").not_in_c_struct();
    identity.declare(op);
    paged.declare_scale(op);
  }

  void run(Call& call) const {
    const AttentionSpec spec = identity.spec();
    require(spec.is_latent(), "plan was made for attention, which plan_run takes; expected one for MLA");
    plan.expect_bytes(spec.bytes());
    check_arrays(spec.shape, call);
    const RunInputs inputs{.q = q_nope,
                           .k = paged.cache,
                           .v = paged.cache,
                           .page_table = page_table,
                           .page_indptr = page_indptr,
                           .out = out,
                           .lse = lse,
                           .options = {.k_scale = paged.scale, .v_scale = paged.scale}};
    mla::Params params{params_of_checked_rows(spec, inputs, call), token_array(q_pe), rotary_keys()};
    params.k.row_bytes = params.v.row_bytes = mla::kLatentDim * paged.cache.element_bytes();
    void* memory = call.take_scratch(scratch, scratch_bytes(spec));
    if (call.checks_values()) check_planned_values(spec, params, plan, inputs, call);
    if (call.is_dry_run()) return;
    select_part(spec, 0, plan.data(), call, params);
    params.scratch = attention::Scratch(memory, params.shape, params.config);
    call.launch(params);
  }

 private:
  void check_arrays(const attention::Shape& shape, Call& call) const {
    check_queries(q_nope, mla::kLatentDim, "[tokens, num_heads, 512]", shape, call);
    q_pe.expect_shape({q_nope.size(0), shape.qo_heads, mla::kRopeDim}, "[tokens, num_heads, 64]");
    out.expect_shape_of(q_nope);
    paged.check();
    for (const Tensor* tensor : {&q_nope, &q_pe, &out}) check_rows(*tensor, shape.dtype, shape, call);
    check_rows(paged.cache, shape.kv_dtype, shape, call);
    if (paged.pe_cache) check_rows(paged.pe_cache, shape.kv_dtype, shape, call);
    // Here, so that a bad one is refused under its own name.
    paged.scale.checked("kv_scale", 1, call);
  }

  attention::KvArray rotary_keys() const {
    const Tensor& holder = paged.pe_holder();
    const int bytes = holder.element_bytes();
    return {paged.pe_data(), holder.stride(0) * bytes, holder.stride(1) * bytes, 0, mla::kRopeDim * bytes};
  }
};

}  // namespace

KERNRT_EXPORTED int kernrt_mla_create(const void* config, void** attention) {
  return create_attention<MlaConfig>("mla_create", config, attention);
}

KERNRT_EXPORTED int kernrt_mla_run(const void* plan, const void* args, void* stream) {
  return guarded_for_c("mla_run", [&] {
    run_on_stream(given(static_cast<const PlanHandle*>(plan), "plan").bind<MlaRun>(args), stream);
  });
}

}  // namespace kernrt::ffi

KERNRT_EXPORT_RECORD(mla_config, kernrt::ffi::MlaConfig);
KERNRT_EXPORT_METHOD(mla_run, kernrt::ffi::MlaRun);
KERNRT_EXPORT_FUNCTION(mla_workspace_terms, kernrt::ffi::workspace_terms<kernrt::ffi::MlaConfig>);
