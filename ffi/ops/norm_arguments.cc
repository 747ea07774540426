#include "ffi/ops/norm_arguments.h"

#include <cmath>

#include "ffi/ops/row_layout.h"

namespace kernrt::ffi {

float checked_eps(double eps) {
  require(eps >= 0 && std::isfinite(static_cast<float>(eps)), "eps is ", eps,
          ", expected a finite number, 0 or more");
  return static_cast<float>(eps);
}

void RmsArguments::declare_options(Declaration& op) const {
  op.option("eps", eps, "added to the mean square");
  op.option("weight_offset", weight_offset, "added to the weight, in fp32; Gemma's is 1");
}

RowShape RmsArguments::checked_shape() const {
  const DType dtype = x.float_type();
  x.expect_dense_rows();
  if (residual) expect_rows_like(residual, x);
  weight.expect_type_of(x);
  weight.expect_shape({x.size(-1)}, "[width]");
  weight.expect_dense_rows();
  require(std::isfinite(static_cast<float>(weight_offset)), "weight_offset is ", weight_offset,
          ", expected a finite number");
  return {count_rows(x, 1), x.size(-1), dtype,
          is_in_packs(x) && is_in_packs(residual) && is_in_packs(weight)};
}

norm::RmsInput RmsArguments::input() const {
  return {
      .eps = checked_eps(eps),
      .weight_offset = static_cast<float>(weight_offset),
      .inverse_width = 1.f / x.size(-1),
      .weight = weight.data(),
      .x = rows_of(x, 1),
      .residual = rows_of(residual, 1),
  };
}

}  // namespace kernrt::ffi
