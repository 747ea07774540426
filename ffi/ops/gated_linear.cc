#include "kernels/gemm/gated_linear.h"

#include "ffi/ops/gate_arguments.h"
#include "ffi/ops/linear_arguments.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"

namespace kernrt::ffi {
namespace {

struct GatedLinear : LinearArguments {
  static constexpr const char* kName = "gated_linear";
  std::string_view function = "silu";
  GateOptions gate;
  Tensor scratch;

  void declare(Declaration& op) const {
    op.doc("out = the gated activation of linear(x, weight), which is first rounded to out's dtype.");
    op.input("x", x, "[..., K], of any dtype that linear takes").rowwise();
    op.input("weight", weight, "[2 * N, K], or [2 * N, K / 8] if packed, as in linear: gates, then ups");
    op.output("out", out, "[..., N], float16, bfloat16 or float32").rowwise();
    op.option("activation", function, "silu, gelu, gelu_tanh or clamped_swiglu");
    gate.declare_options(op);
    op.scratch(scratch);
    declare_factors(op, "[2 * N], float16, bfloat16 or float32, with any strides", /*is_rowwise=*/true);
  }

  void run(Call& call) const {
    weight.expect_ndim(2, "[2 * N, K]");
    require(weight.size(0) % 2 == 0, "weight has shape ", weight.shape(),
            ", expected an even number of rows: gates, then ups");
    const DType dtype = out.float_type();
    gemm::Params product = checked(call, /*columns_per_result=*/2);
    const activation::Function chosen = gate.checked_function(function);
    const int32_t rows = count_rows(out, 1);
    const int64_t width = out.size(-1), pitch = round_up<int64_t>(2 * width * size_of(dtype), kPackBytes);
    require(rows == 0 || pitch <= INT64_MAX / rows, "out has shape ", out.shape(),
            ", expected fewer elements");
    const Rows both{.outer_stride = pitch};
    activation::Params activation{
        {rows, width, dtype, is_in_packs(out)}, gate.input(chosen, width, both), rows_of(out, 1)};
    product.out.data = call.take_scratch(scratch, rows * pitch);
    product.out.token_stride = pitch / size_of(dtype);
    activation.input.x.data = static_cast<char*>(product.out.data);
    if (out.numel() == 0) return;

    ProductLaunches launches(product);
    int64_t out_stride = product.out.token_stride * product.tokens;
    for (int axis = x.ndim() - 3; axis >= 0; out_stride *= x.size(axis--))
      launches.add(leading_axis(product, axis, out_stride));
    if (launches.is_one_matrix()) return call.launch(gemm::GatedLinearParams{product, activation});
    launches.launch(call);
    call.launch(activation);
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(gated_linear, kernrt::ffi::GatedLinear);
