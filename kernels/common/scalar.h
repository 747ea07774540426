// One value to and from fp32, alike on both devices. Users' ops convert with these.
#pragma once

#include <bit>

#include "kernels/common/dtype.h"

#ifdef __CUDACC__
#include "kernels/common/convert.cuh"
#endif

namespace kernrt {

// T is float, Half or BFloat16.
template <class T>
KERNRT_HD float as_float(T value) {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>);
#ifdef __CUDA_ARCH__
  return to_float(value);
#else
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return std::bit_cast<float>(uint32_t{value.bits} << 16);
  } else {
    const uint32_t magnitude = value.bits & 0x7fff, rebias = magnitude >= 0x7c00 ? 224 << 23 : 112 << 23;
    const float size =
        magnitude < 0x400 ? magnitude * 0x1p-24f : std::bit_cast<float>((magnitude << 13) + rebias);
    return value.bits & 0x8000 ? -size : size;
  }
#endif
}

// Rounds to nearest even. The 16-bit types saturate, infinities too, and NaN stays NaN.
template <class T>
KERNRT_HD T round_to(float value) {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>);
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
#ifdef __CUDA_ARCH__
    return {static_cast<uint16_t>(pack_pair<T>(value, 0.f))};
#else
    constexpr bool kIsHalf = std::is_same_v<T, Half>;
    constexpr uint32_t kDropped = kIsHalf ? 13 : 16, kLargest = kIsHalf ? 0x477fe000 : 0x7f7f0000;
    const uint32_t bits = std::bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000) return {0x7fff};
    const uint32_t rebiased = lesser(magnitude, kLargest) - (kIsHalf ? 112 << 23 : 0);
    uint32_t rounded = (rebiased + (1 << (kDropped - 1)) - 1 + (rebiased >> kDropped & 1)) >> kDropped;
    if (kIsHalf && magnitude < 113 << 23) {
      // A denormal: the addition rounds to units of 2^-24.
      rounded =
          std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - std::bit_cast<uint32_t>(0.5f);
    }
    return {static_cast<uint16_t>(rounded | (bits >> 16 & 0x8000))};
#endif
  }
}

}  // namespace kernrt
