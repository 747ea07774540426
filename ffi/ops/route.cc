#include <cmath>

#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/moe/layer.h"
#include "kernels/route/params.h"

namespace kernrt::ffi {
namespace {

struct MoeRoute {
  static constexpr const char* kName = "moe_route";
  Tensor logits, weights, ids, bias;
  std::string_view scoring = "softmax";
  bool renormalize = false;
  int64_t num_groups = 1, top_groups = 1;
  double scale = 1.0;

  void declare(Declaration& op) const {
    op.doc("Chooses each token's top_k experts, best first and with the lower id first among equals.");
    op.input("logits", logits, "[..., experts], float16, bfloat16 or float32; up to 512 experts").rowwise();
    op.output("weights", weights, "[..., top_k], float32: the scores, without the bias").rowwise();
    op.output("ids", ids, "[..., top_k], int32: distinct and in range, whatever the logits").rowwise();
    op.option("scoring", scoring, "softmax or sigmoid");
    op.option("renormalize", renormalize, "divide the weights by their sum");
    op.input("bias", bias, "float32, float16 or bfloat16 [experts]: added to the scores, for choosing only")
        .optional();
    op.option("num_groups", num_groups, "equal runs of experts, ranked by the sum of their two best");
    op.option("top_groups", top_groups, "how many of the best groups the experts are chosen from");
    op.option("scale", scale, "multiplies the weights last");
  }

  void run(Call& call) const {
    const DType dtype = logits.float_type();
    logits.expect_dense_rows();
    const int64_t experts = logits.size(-1);
    require(experts >= 1 && experts <= moe::kMaxExperts, "logits has shape ", logits.shape(),
            ", expected 1 to ", moe::kMaxExperts, " experts");
    require(scoring == "softmax" || scoring == "sigmoid", "scoring is '", scoring,
            "', expected 'softmax' or 'sigmoid'");
    require(std::isfinite(static_cast<float>(scale)), "scale is ", scale,
            ", expected a number that is finite in float32");
    if (bias) {
      bias.expect_shape({experts}, "[experts]");
      bias.expect_dense_rows();
    }
    const route::Groups groups = checked_groups(experts);
    const int32_t top_k = checked_top_k(groups);
    call.launch(route::Params{
        .tokens = count_rows(logits, 1),
        .experts = static_cast<int32_t>(experts),
        .top_k = top_k,
        .scoring = scoring == "softmax" ? route::Scoring::kSoftmax : route::Scoring::kSigmoid,
        .groups = groups,
        .renormalize = renormalize,
        .scale = static_cast<float>(scale),
        .dtype = dtype,
        .bias_dtype = bias ? bias.float_type() : DType::kFloat32,
        .bias = bias.data(),
        .logits = rows_of(logits, 1),
        .weights = rows_of(weights, 1),
        .ids = rows_of(ids, 1),
    });
  }

 private:
  route::Groups checked_groups(int64_t experts) const {
    require(num_groups >= 1 && experts % num_groups == 0, "num_groups is ", num_groups,
            ", expected a divisor of the ", experts, " experts");
    require(top_groups >= 1 && top_groups <= num_groups, "top_groups is ", top_groups,
            ", expected 1 to num_groups, ", num_groups);
    return {static_cast<int32_t>(num_groups), static_cast<int32_t>(top_groups),
            Divisor(static_cast<int32_t>(experts / num_groups))};
  }

  int32_t checked_top_k(const route::Groups& groups) const {
    weights.expect_type(DType::kFloat32);
    weights.expect_dense_rows();
    expect_leading_axes_of(weights, 1, logits, 1);
    if (!same_type(ids.dtype(), {kDLInt, 32, 1}))
      fail(ErrorKind::kType, "ids has dtype ", TypeName{ids.dtype()}, ", expected int32");
    ids.expect_shape_of(weights);
    ids.expect_dense_rows();
    const int64_t top_k = weights.size(-1), candidates = groups.kept * groups.size.value();
    require(top_k <= candidates, "top_k is ", top_k, ", expected at most the ", candidates, " experts",
            groups.kept < groups.count ? " in top_groups groups" : "");
    return static_cast<int32_t>(top_k);
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(moe_route, kernrt::ffi::MoeRoute);
