// What the ops that compute an RMS norm share.
#pragma once

#include "ffi/runtime/call.h"
#include "kernels/norm/params.h"

namespace kernrt::ffi {

struct RmsArguments {
  Tensor x, residual, weight;  // `residual` may be absent
  double eps = 1e-6;
  double weight_offset = 0.0;

  void declare_options(Declaration& op) const;
  // Checks the arguments. The shape is aligned if the inputs are.
  RowShape checked_shape() const;
  norm::RmsInput input() const;
};

float checked_eps(double eps);

}  // namespace kernrt::ffi
