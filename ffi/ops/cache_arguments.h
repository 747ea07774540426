// The arguments that say where and how keys and values are stored.
#pragma once

#include "ffi/ops/scales.h"
#include "kernels/cache/params.h"

namespace kernrt::ffi {

struct CacheArguments {
  Tensor k_cache, v_cache, slots;
  std::string_view layout = "NHD";
  ScaleArgument k_scale, v_scale;

  void declare(Declaration& op) const;
  cache::Params checked(Call& call, const Tensor& k, const Tensor& v) const;
};

// The greatest power of two, up to kPackBytes elements, that divides the address and size of every row of
// those tensors that are given.
int alignment_of(std::initializer_list<const Tensor*> tensors);

}  // namespace kernrt::ffi
