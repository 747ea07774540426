// What a cache stores of a value on the GPU, before it is rounded.
#pragma once

#include <cfloat>
#include <type_traits>

#include "kernels/common/portable.h"

namespace kernrt::cache {

template <class Stored>
__device__ __forceinline__ float quotient(float real, float scale) {
  // A product with the reciprocal would round some ties the other way than the CPU.
  const float stored = scale == 0.f && real == real ? 0.f : __fdiv_rn(real, scale);
  // The narrow types saturate as they round.
  return std::is_same_v<Stored, float> ? clamped(stored, -FLT_MAX, FLT_MAX) : stored;
}

}  // namespace kernrt::cache
