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

// That a cache of this dtype, and a scale, suit the rows `k` that are appended.
DType checked_cache_type(const Tensor& k_cache, const Tensor& k);
HeadScale checked_scale(Call& call, const ScaleArgument& scale, const char* name, const Tensor& k,
                        int64_t heads);
// For call.checks_values().
void check_slots(Call& call, const Tensor& slots, const cache::Params& params);

// The greatest power of two, up to kPackBytes elements, that divides the address and size of every row of
// those tensors that are given.
int alignment_of(std::initializer_list<const Tensor*> tensors);

}  // namespace kernrt::ffi
