#include "ffi/ops/gate_arguments.h"

#include <cmath>

#include "ffi/ops/row_layout.h"

namespace kernrt::ffi {

void GateArguments::declare_x(Declaration& op) const {
  op.input("x", x, "[..., 2 * width], float16, bfloat16 or float32").rowwise();
}

void GateOptions::declare_options(Declaration& op) const {
  op.option("alpha", alpha, "the slope of clamped_swiglu's sigmoid");
  op.option("limit", limit, "clamped_swiglu's bound on gate, and on the magnitude of up");
  op.option("interleave", interleave, "whether gates and ups take turns, rather than fill half a row each");
}

RowShape GateArguments::checked_shape(const Tensor& out) const {
  const DType dtype = x.float_type();
  x.expect_dense_rows();
  require(x.size(-1) % 2 == 0, "x has shape ", x.shape(), ", expected an even last axis: gate, then up");
  const int64_t width = x.size(-1) / 2;
  out.expect_dense_rows();
  expect_leading_axes_of(out, 1, x, 1);
  require(out.size(-1) == width, "out has shape ", out.shape(), ", expected half the width of x, ", width);
  return {count_rows(x, 1), width, dtype, is_in_packs(x) && width % pack_size(dtype, true) == 0};
}

activation::GateInput GateArguments::input(activation::Function function) const {
  return GateOptions::input(function, x.size(-1) / 2, rows_of(x, 1));
}

activation::GateInput GateOptions::input(activation::Function function, int64_t width, const Rows& x) const {
  require(std::isfinite(static_cast<float>(alpha)), "alpha is ", alpha, ", expected a finite number");
  require(limit >= 0, "limit is ", limit, ", expected 0 or more");
  return {function, interleave, static_cast<float>(alpha), static_cast<float>(limit), width, x};
}

activation::Function GateOptions::checked_function(std::string_view function) const {
  using enum activation::Function;
  if (function == "clamped_swiglu") return kClampedSwiglu;
  require(function == "silu" || function == "gelu" || function == "gelu_tanh", "activation is '", function,
          "', expected 'silu', 'gelu', 'gelu_tanh' or 'clamped_swiglu'");
  const GateOptions unset;
  require(alpha == unset.alpha && limit == unset.limit, alpha == unset.alpha ? "limit" : "alpha",
          " is given and activation is '", function, "', expected it only with 'clamped_swiglu'");
  return function == "silu" ? kSilu : function == "gelu" ? kGelu : kGeluTanh;
}

}  // namespace kernrt::ffi
