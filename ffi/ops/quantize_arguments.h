// What the ops that quantise their result share.
#pragma once

#include "ffi/runtime/call.h"
#include "kernels/quantize/params.h"

namespace kernrt::ffi {

// Checks the dtype and the strides of `out`, whose shape the caller has checked, and gives all of a target
// but its scales. Clears `shape.aligned` unless `out` suits it.
quantize::Target checked_output(const Tensor& out, RowShape& shape);

// For the ops whose rows are independent.
struct QuantizeArguments {
  Tensor out, out_scales, scales;
  int64_t group_size = 0;
  double scale = 1;

  void declare(Declaration& op) const;
  // As checked_output(), with the scales. `x` is what the op reads.
  quantize::Target checked(Call& call, const Tensor& x, RowShape& shape) const;

 private:
  HeadScale checked_given_scale(Call& call) const;
};

void expect_scales_apart(const Call& call, const Tensor& out_scales, const Tensor& x);

}  // namespace kernrt::ffi
