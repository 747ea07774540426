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

struct MergeStackedStates {
  static constexpr const char* kName = "merge_stacked_states";
  Tensor out_a, lse_a, out, lse;
  int64_t axis = 0;

  // The tensors are rowwise under a negative axis, which is what Python passes.
  void declare(Declaration& op) const {
    op.doc("Merges a stack of attention states, of disjoint sets of keys, into that of their union.");
    op.input("out_a", out_a, "[..., dim], float16, bfloat16 or float32, with the states along axis")
        .rowwise();
    op.input("lse_a", lse_a, "[...], float32: the natural log-sum-exp, or -inf for no keys").rowwise();
    op.output("out", out, "like out_a, without axis").rowwise();
    op.output("lse", lse, "like lse_a, without axis").optional().rowwise();
    op.option("axis", axis, "an axis of lse_a; a negative one counts from its end");
  }

  void run(Call& call) const {
    const DType dtype = out_a.float_type();
    require(out_a.ndim() >= 2, "out_a has shape ", out_a.shape(),
            ", expected a stack, [..., states, ..., dim]");
    out_a.expect_dense_rows();
    lse_a.expect_type(DType::kFloat32);
    expect_leading_axes_of(lse_a, 0, out_a, 1);
    const int axes = lse_a.ndim();
    require(axis >= -axes && axis < axes, "axis is ", axis, ", expected ", -axes, " to ", axes - 1,
            " for lse_a of shape ", lse_a.shape());
    const auto stacked = static_cast<int>(axis < 0 ? axis + axes : axis);
    require(out_a.size(stacked) <= INT32_MAX, "out_a has shape ", out_a.shape(),
            ", expected fewer than 2^31 states");
    check_outputs(stacked);
    call.launch(merge::StackParams{
        .shape = {count_rows(out, 1), out.size(-1), dtype, is_in_packs(out_a) && is_in_packs(out)},
        .count = static_cast<int32_t>(out_a.size(stacked)),
        .first = {rows_of(out_a, 1, stacked), rows_of(lse_a, 0, stacked)},
        .out_stride = out_a.stride(stacked) * out_a.element_bytes(),
        .lse_stride = lse_a.stride(stacked) * lse_a.element_bytes(),
        .merged = {rows_of(out, 1), rows_of(lse, 0)},
    });
  }

 private:
  void check_outputs(int stacked) const {
    out.expect_type_of(out_a);
    bool matches = out.ndim() == out_a.ndim() - 1;
    for (int at = 0; matches && at < out.ndim(); ++at)
      matches = out.size(at) == out_a.size(at + (at >= stacked));
    require(matches, "out has shape ", out.shape(), ", expected that of out_a, ", out_a.shape(),
            ", without axis ", stacked);
    out.expect_dense_rows();
    if (!lse) return;
    lse.expect_type(DType::kFloat32);
    expect_leading_axes_of(lse, 0, out, 1);
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(merge_states, kernrt::ffi::MergeStates);
KERNRT_EXPORT_OP(merge_stacked_states, kernrt::ffi::MergeStackedStates);
