// A scale that comes as a number or as an array, in two arguments.
#pragma once

#include "ffi/runtime/call.h"
#include "kernels/common/head_scale.h"

namespace kernrt::ffi {

struct ScaleArgument {
  double scalar = 1;
  Tensor array;

  void declare(Declaration& op, const char* name, const char* array_name) const;
  HeadScale checked(const char* name, int64_t heads, Call& call) const;
};

}  // namespace kernrt::ffi
