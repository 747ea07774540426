// The arguments that linear and grouped_linear share, and their checks.
#pragma once

#include "ffi/ops/product.h"

namespace kernrt::ffi {

// A scale's axes are those of its operand, from the first, and it repeats along any that it lacks. So the
// rule still holds when `jax.vmap` gives both a leading axis.
inline int64_t factor_stride(const Tensor& factors, int axis) {
  return factors && axis >= 0 && axis < factors.ndim() ? factors.stride(axis) : 0;
}

struct LinearArguments {
  Tensor x, weight, out, bias, x_scales, weight_scales, weight_zero;
  double x_scale = 1, weight_scale = 1;
  int64_t block_rows = 0, block_depth = 0;
  ProductOptions options;

  // Those after x, the weight and out.
  void declare_factors(Declaration& op, const char* bias_doc, bool is_rowwise) const;

  // For the last two axes of x, and all of the weight. Both must have a fitting number of axes.
  gemm::Params checked(const Call& call) const;
  // The same in parts, for an op whose results are not the product itself. The first leaves `params.out`.
  gemm::Params checked_inputs(const Call& call) const;
  void expect_result(const Call& call, const Tensor& result, int32_t width) const;
  void expect_apart_from_inputs(const Call& call, const Tensor& result) const;
  // An axis of x before its last two, along which the weight stays the same.
  ProductAxis leading_axis(const gemm::Params& params, int axis, int64_t out_stride) const;

 private:
  void read_operands(const Call& call, gemm::Params& params) const;
  gemm::Element checked_out_element(const gemm::Params& params) const;
  void read_8bit_scales(gemm::Params& params) const;
  void read_4bit_scales(gemm::Params& params) const;
  gemm::Factors checked_bias(int32_t columns) const;

  bool has_block() const { return block_rows != 0 || block_depth != 0; }
  // The name of one that is given, or null.
  const char* given_x_scale() const { return x_scales ? "x_scales" : x_scale != 1 ? "x_scale" : nullptr; }
  const char* given_weight_scale() const {
    return weight_scales ? "weight_scales" : weight_scale != 1 ? "weight_scale" : nullptr;
  }
  // Refuses the named argument, unless the name is null. `needs` are the weights that it serves.
  void refuse(const char* given, const char* needs) const;
};

}  // namespace kernrt::ffi
