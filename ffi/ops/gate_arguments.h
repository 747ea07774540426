// What the ops that compute a gated activation share.
#pragma once

#include "ffi/runtime/call.h"
#include "kernels/activation/params.h"

namespace kernrt::ffi {

struct GateOptions {
  double alpha = 1.702;
  double limit = 7.0;
  bool interleave = false;

  void declare_options(Declaration& op) const;
  // For an op that takes the activation by name.
  activation::Function checked_function(std::string_view function) const;
  activation::GateInput input(activation::Function function, int64_t width, const Rows& x) const;
};

struct GateArguments : GateOptions {
  Tensor x;

  void declare_x(Declaration& op) const;
  // Checks x, and the shape of `out`. The shape is aligned if both halves of x are.
  RowShape checked_shape(const Tensor& out) const;
  activation::GateInput input(activation::Function function) const;
};

}  // namespace kernrt::ffi
