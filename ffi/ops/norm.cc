#include <cmath>

#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/norm/params.h"

namespace kernrt::ffi {
namespace {

// What the two ops share. Each leaves one of `out` and `residual` absent.
struct Norm {
  Tensor x, residual, weight, out;
  double eps = 1e-6;
  double weight_offset = 0.0;

  void declare_options(Declaration& op) const {
    op.option("eps", eps, "added to the mean square");
    op.option("weight_offset", weight_offset, "added to the weight, in fp32; Gemma's is 1");
  }

  void run(Call& call) const {
    const DType dtype = x.float_type();
    x.expect_dense_rows();
    if (residual) expect_rows_like(residual, x);
    weight.expect_type_of(x);
    weight.expect_shape({x.size(-1)}, "[width]");
    weight.expect_dense_rows();
    if (out) expect_rows_like(out, x);
    require(eps >= 0 && std::isfinite(static_cast<float>(eps)), "eps is ", eps,
            ", expected a finite number, 0 or more");
    require(std::isfinite(static_cast<float>(weight_offset)), "weight_offset is ", weight_offset,
            ", expected a finite number");
    const bool aligned = is_in_packs(x) && is_in_packs(residual) && is_in_packs(weight) && is_in_packs(out);
    call.launch(norm::Params{
        .shape = {count_rows(x, 1), x.size(-1), dtype, aligned},
        .eps = static_cast<float>(eps),
        .weight_offset = static_cast<float>(weight_offset),
        .weight = weight.data(),
        .x = rows_of(x, 1),
        .out = rows_of(out ? out : x, 1),
        .residual = rows_of(residual, 1),
    });
  }
};

struct RmsNorm : Norm {
  static constexpr const char* kName = "rmsnorm";

  void declare(Declaration& op) const {
    op.doc("out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset), along the last axis.");
    op.input("x", x, "[..., width], float16, bfloat16 or float32").rowwise();
    op.input("weight", weight, "[width], of x's dtype");
    op.output("out", out, "like x, and may be x").rowwise();
    declare_options(op);
  }
};

struct AddRmsNorm : Norm {
  static constexpr const char* kName = "add_rmsnorm";

  void declare(Declaration& op) const {
    op.doc("residual += x, and x becomes the rmsnorm of that sum before it is rounded.");
    op.updated("x", x, "[..., width], float16, bfloat16 or float32").rowwise();
    op.updated("residual", residual, "like x").rowwise();
    op.input("weight", weight, "[width], of x's dtype");
    declare_options(op);
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(rmsnorm, kernrt::ffi::RmsNorm);
KERNRT_EXPORT_OP(add_rmsnorm, kernrt::ffi::AddRmsNorm);
