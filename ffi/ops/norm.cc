#include "ffi/ops/apart.h"
#include "ffi/ops/norm_arguments.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"

namespace kernrt::ffi {
namespace {

// What the two RMS norms share. Each leaves one of `out` and `residual` absent.
struct Norm : RmsArguments {
  Tensor out;

  void run(Call& call) const {
    RowShape shape = checked_shape();
    if (out) expect_rows_like(out, x);
    if (residual) expect_apart(call, residual, weight);
    shape.aligned = shape.aligned && is_in_packs(out);
    call.launch(norm::RmsParams{shape, input(), rows_of(out ? out : x, 1)});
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

struct LayerNorm {
  static constexpr const char* kName = "layernorm";
  Tensor x, weight, bias, out;
  double eps = 1e-5;

  void declare(Declaration& op) const {
    op.doc("out = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias, along the last axis.");
    op.input("x", x, "[..., width], float16, bfloat16 or float32").rowwise();
    op.input("weight", weight, "[width], of x's dtype or float32");
    op.input("bias", bias, "like weight").optional();
    op.output("out", out, "like x, and may be x").rowwise();
    op.option("eps", eps, "added to the variance");
  }

  void run(Call& call) const {
    const DType dtype = x.float_type();
    x.expect_dense_rows();
    const bool has_fp32_weights = same_type(weight.dtype(), to_dlpack(DType::kFloat32));
    if (!has_fp32_weights && !same_type(weight.dtype(), x.dtype())) {
      fail(ErrorKind::kType, "weight has dtype ", TypeName{weight.dtype()}, ", expected that of x, ",
           TypeName{x.dtype()}, dtype == DType::kFloat32 ? "" : ", or float32");
    }
    weight.expect_shape({x.size(-1)}, "[width]");
    weight.expect_dense_rows();
    if (bias) expect_rows_like(bias, weight);
    expect_rows_like(out, x);
    const bool aligned = is_in_packs(x) && is_in_packs(weight) && is_in_packs(bias) && is_in_packs(out);
    call.launch(norm::LayerParams{
        .shape = {count_rows(x, 1), x.size(-1), dtype, aligned},
        .has_fp32_weights = has_fp32_weights,
        .input = {checked_eps(eps), 1.f / x.size(-1), weight.data(), bias.data(), rows_of(x, 1)},
        .out = rows_of(out, 1),
    });
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(rmsnorm, kernrt::ffi::RmsNorm);
KERNRT_EXPORT_OP(add_rmsnorm, kernrt::ffi::AddRmsNorm);
KERNRT_EXPORT_OP(layernorm, kernrt::ffi::LayerNorm);
