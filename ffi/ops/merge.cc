#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/merge/params.h"

namespace kernrt::ffi {
namespace {

struct MergeStates {
  static constexpr const char* kName = "merge_states";
  Tensor out_a, lse_a, out_b, lse_b, out, lse;

  void declare(Declaration& op) const {
    op.doc("Merges the attention states of two disjoint sets of keys into that of their union.");
    op.input("out_a", out_a, "[..., dim], float16, bfloat16 or float32").rowwise();
    op.input("lse_a", lse_a, "[...], float32: the natural log-sum-exp, or -inf for no keys").rowwise();
    op.input("out_b", out_b, "like out_a").rowwise();
    op.input("lse_b", lse_b, "like lse_a").rowwise();
    op.output("out", out, "like out_a, and may be out_a or out_b").rowwise();
    op.output("lse", lse, "like lse_a, and may be lse_a or lse_b").rowwise();
  }

  void run(Call& call) const {
    const DType dtype = out_a.float_type();
    out_a.expect_dense_rows();
    merge::Params params{
        .shape = {count_rows(out_a, 1), out_a.size(-1), dtype},
        .a = checked_state(out_a, lse_a),
        .b = checked_state(out_b, lse_b),
        .merged = checked_state(out, lse),
    };
    params.shape.aligned = is_in_packs(out_a) && is_in_packs(out_b) && is_in_packs(out);
    call.launch(params);
  }

 private:
  merge::State checked_state(const Tensor& values, const Tensor& log_sum_exp) const {
    expect_rows_like(values, out_a);
    log_sum_exp.expect_type(DType::kFloat32);
    expect_leading_axes_of(log_sum_exp, 0, out_a, 1);
    return {rows_of(values, 1), rows_of(log_sum_exp, 0)};
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(merge_states, kernrt::ffi::MergeStates);
