#include "ffi/ops/apart.h"
#include "ffi/ops/gate_arguments.h"
#include "ffi/ops/norm_arguments.h"
#include "ffi/ops/quantize_arguments.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"

namespace kernrt::ffi {
namespace {

constexpr const char* kRowsDoc = "[..., width], float16, bfloat16 or float32";

RowShape checked_shape(const Tensor& x, const Tensor& out) {
  const DType dtype = x.float_type();
  x.expect_dense_rows();
  out.expect_shape_of(x);
  return {count_rows(x, 1), x.size(-1), dtype, is_in_packs(x)};
}

struct Quantize {
  static constexpr const char* kName = "quantize";
  Tensor x;
  QuantizeArguments result;

  void declare(Declaration& op) const {
    op.doc(
        "out = x / scale, in 8 bits. The scale is given, or computed for each row or each group of a row.");
    op.input("x", x, kRowsDoc).rowwise();
    result.declare(op);
  }

  void run(Call& call) const {
    RowShape shape = checked_shape(x, result.out);
    const quantize::Target target = result.checked(call, x, shape);
    call.launch(quantize::Params<Rows>{shape, rows_of(x, 1), target});
  }
};

// An op of its own, since its rows are not independent and it alone needs scratch.
struct QuantizePerTensor {
  static constexpr const char* kName = "quantize_per_tensor";
  Tensor x, out, out_scales, scratch;

  void declare(Declaration& op) const {
    op.doc("out = x / scale, in 8 bits, with one scale that is computed for all of x.");
    op.input("x", x, kRowsDoc);
    op.output("out", out, "[..., width], float8_e4m3fn, float8_e5m2 or int8");
    op.output("out_scales", out_scales, "float32, one element");
    op.scratch(scratch);
  }

  void run(Call& call) const {
    RowShape shape = checked_shape(x, out);
    quantize::Target target = checked_output(out, shape);
    out_scales.expect_type(DType::kFloat32);
    require(out_scales.numel() == 1, "out_scales has shape ", out_scales.shape(), ", expected one element");
    expect_scales_apart(call, out_scales, x);
    // A GPU runs one row even so, to write the scale, and would step through all of its width.
    if (shape.rows == 0) shape.width = 0;
    const int64_t scratch_bytes = call.on_gpu() ? quantize::kPartialMaxima * sizeof(float) : 0;
    target.scaling = quantize::Scaling::kPerTensor;
    target.partial_maxima = static_cast<float*>(call.take_scratch(scratch, scratch_bytes));
    target.scales = rows_of(out_scales, 0);
    call.launch(quantize::Params<Rows>{shape, rows_of(x, 1), target});
  }
};

struct NormAndQuantize : RmsArguments {
  QuantizeArguments result;

  void declare_after_rows(Declaration& op) const {
    op.input("weight", weight, "[width], of x's dtype");
    result.declare(op);
    declare_options(op);
  }

  void run(Call& call) const {
    RowShape shape = checked_shape();
    result.out.expect_shape_of(x);
    const quantize::Target target = result.checked(call, x, shape);
    if (result.out_scales) expect_scales_apart(call, result.out_scales, weight);
    if (residual) expect_apart(call, residual, weight);
    call.launch(quantize::Params<norm::RmsInput>{shape, input(), target});
  }
};

struct RmsNormAndQuantize : NormAndQuantize {
  static constexpr const char* kName = "rmsnorm_and_quantize";

  void declare(Declaration& op) const {
    op.doc("Quantises the rmsnorm of x before it is rounded.");
    op.input("x", x, kRowsDoc).rowwise();
    declare_after_rows(op);
  }
};

struct AddRmsNormAndQuantize : NormAndQuantize {
  static constexpr const char* kName = "add_rmsnorm_and_quantize";

  void declare(Declaration& op) const {
    op.doc("residual += x, and the rmsnorm of that sum is quantised, with no rounding in between.");
    op.input("x", x, kRowsDoc).rowwise();
    op.updated("residual", residual, "like x").rowwise();
    declare_after_rows(op);
  }
};

struct GateAndQuantize : GateArguments {
  static constexpr const char* kName = "gate_and_quantize";
  QuantizeArguments result;
  std::string_view function = "silu";

  void declare(Declaration& op) const {
    op.doc("Quantises a gated activation of x before it is rounded.");
    declare_x(op);
    result.declare(op);
    op.option("activation", function, "silu, gelu, gelu_tanh or clamped_swiglu");
    declare_options(op);
  }

  void run(Call& call) const {
    RowShape shape = checked_shape(result.out);
    const quantize::Target target = result.checked(call, x, shape);
    call.launch(quantize::Params<activation::GateInput>{shape, input(checked_function(function)), target});
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(quantize, kernrt::ffi::Quantize);
KERNRT_EXPORT_OP(quantize_per_tensor, kernrt::ffi::QuantizePerTensor);
KERNRT_EXPORT_OP(rmsnorm_and_quantize, kernrt::ffi::RmsNormAndQuantize);
KERNRT_EXPORT_OP(add_rmsnorm_and_quantize, kernrt::ffi::AddRmsNormAndQuantize);
KERNRT_EXPORT_OP(gate_and_quantize, kernrt::ffi::GateAndQuantize);
