#include "kernels/gemm/gated_linear.h"

#include "ffi/ops/gate_arguments.h"
#include "ffi/ops/linear_arguments.h"
#include "ffi/ops/quantize_arguments.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"

namespace kernrt::ffi {
namespace {

// A product into scratch, and what its activation reads there.
struct GatedProduct {
  gemm::Params product;
  RowShape shape;
  activation::GateInput input;
};

struct GatedArguments : LinearArguments {
  std::string_view function = "silu";
  GateOptions gate;
  Tensor scratch;

  void declare_operands(Declaration& op) const {
    op.input("x", x, "[..., K], of any dtype that linear takes").rowwise();
    op.input("weight", weight, "[2 * N, K], or [2 * N, K / 8] if packed, as in linear: gates, then ups");
  }

  void declare_rest(Declaration& op) const {
    op.option("activation", function, "silu, gelu, gelu_tanh or clamped_swiglu");
    gate.declare_options(op);
    op.scratch(scratch);
    declare_factors(op, "[2 * N], float16, bfloat16 or float32, with any strides", /*is_rowwise=*/true);
  }

  gemm::Params checked_product(const Call& call, const Tensor& result) const {
    weight.expect_ndim(2, "[2 * N, K]");
    require(weight.size(0) % 2 == 0, "weight has shape ", weight.shape(),
            ", expected an even number of rows: gates, then ups");
    const gemm::Params product = checked_inputs(call);
    expect_result(call, result, product.columns / 2);
    return product;
  }

  GatedProduct in_scratch(Call& call, gemm::Params product, DType dtype) const {
    const activation::Function chosen = gate.checked_function(function);
    const int32_t rows = count_rows(x, 1);
    const int64_t width = product.columns / 2,
                  pitch = round_up<int64_t>(2 * width * size_of(dtype), kPackBytes);
    require(rows == 0 || pitch <= INT64_MAX / rows, "x has shape ", x.shape(),
            ", expected fewer rows for a weight of shape ", weight.shape());
    activation::GateInput input = gate.input(chosen, width, {.outer_stride = pitch});
    product.out = {call.take_scratch(scratch, rows * pitch), element_of(dtype), 0, pitch / size_of(dtype)};
    input.x.data = static_cast<char*>(product.out.data);
    return {product, {rows, width, dtype, width % pack_size(dtype, true) == 0}, input};
  }

  template <class Activation>
  void launch(const Call& call, gemm::Params product, const Activation& activation) const {
    if (activation.shape.rows == 0) return;
    if (product.columns == 0) return call.launch(activation);
    ProductLaunches launches(product);
    int64_t out_stride = product.out.token_stride * product.tokens;
    for (int axis = x.ndim() - 3; axis >= 0; out_stride *= x.size(axis--))
      launches.add(leading_axis(product, axis, out_stride));
    if (launches.is_one_matrix())
      return call.launch(gemm::GatedLinearParams<Activation>{product, activation});
    launches.launch(call);
    call.launch(activation);
  }
};

struct GatedLinear : GatedArguments {
  static constexpr const char* kName = "gated_linear";

  void declare(Declaration& op) const {
    op.doc("out = the gated activation of linear(x, weight), which is first rounded to out's dtype.");
    declare_operands(op);
    op.output("out", out, "[..., N], float16, bfloat16 or float32").rowwise();
    declare_rest(op);
  }

  void run(Call& call) const {
    const DType dtype = out.float_type();
    GatedProduct gated = in_scratch(call, checked_product(call, out), dtype);
    gated.shape.aligned = is_in_packs(out);
    launch(call, gated.product, activation::Params{gated.shape, gated.input, rows_of(out, 1)});
  }
};

struct GatedLinearAndQuantize : GatedArguments {
  static constexpr const char* kName = "gated_linear_and_quantize";
  QuantizeArguments result;

  void declare(Declaration& op) const {
    op.doc(
        "gate_and_quantize of linear(x, weight), which is first rounded to x's dtype, or from 8 bits to "
        "bfloat16.");
    declare_operands(op);
    result.declare(op);
    declare_rest(op);
  }

  void run(Call& call) const {
    const gemm::Params product = checked_product(call, result.out);
    if (result.out_scales) expect_apart_from_inputs(call, result.out_scales);
    const DType dtype = gemm::bits_of(product.x.element) == 8 ? DType::kBFloat16 : x.float_type();
    GatedProduct gated = in_scratch(call, product, dtype);
    const quantize::Target target = result.checked(call, x, gated.shape);
    launch(call, gated.product, quantize::Params<activation::GateInput>{gated.shape, gated.input, target});
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(gated_linear, kernrt::ffi::GatedLinear);
KERNRT_EXPORT_OP(gated_linear_and_quantize, kernrt::ffi::GatedLinearAndQuantize);
