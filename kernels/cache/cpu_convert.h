// Stores one head in a cache, divided by its scale, on the CPU.
#pragma once

#include <algorithm>

#include "kernels/common/head_scale.h"
#include "kernels/common/simd.h"

namespace kernrt::cache {

template <class T, class Stored>
void convert(const T* source, Stored* target, int32_t width, const HeadScale& scales, int32_t head) {
  if constexpr (std::is_same_v<T, Stored>) {
    if (scales.is_one()) {
      std::copy_n(source, width, target);
      return;
    }
  }
  const float scale = scales[head];
  simd::for_each_vector(width, [&](int64_t start, int count) {
    const simd::Floats real = simd::load(source + start, count);
    simd::Floats stored = scale == 0.f ? (real == real ? 0.f : real) : real / scale;
    // The narrow types saturate as they round.
    if constexpr (std::is_same_v<Stored, float>) {
      stored = simd::min(simd::max(stored, simd::splat(-FLT_MAX)), simd::splat(FLT_MAX));
    }
    simd::store(target + start, stored, count);
  });
}

}  // namespace kernrt::cache
