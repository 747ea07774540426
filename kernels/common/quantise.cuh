// Stores to 8 bits on the GPU. They round to nearest even and saturate, infinities too. In FP8, NaN stays
// NaN.
#pragma once

#include <cuda_fp8.h>

#include "kernels/common/dtype.h"

namespace kernrt {

// Two values in the low half of a register, `low` at the lower address.
template <class T>
__device__ __forceinline__ uint32_t pack_fp8_pair(float low, float high) {
  static_assert(std::is_same_v<T, E4M3> || std::is_same_v<T, E5M2>);
  constexpr __nv_fp8_interpretation_t kFormat = std::is_same_v<T, E4M3> ? __NV_E4M3 : __NV_E5M2;
  return __nv_cvt_float2_to_fp8x2(make_float2(low, high), __NV_SATFINITE, kFormat);
}

// Four values in a register, `a` at the lowest address. NaN becomes 0.
__device__ __forceinline__ uint32_t pack_int8_quad(float a, float b, float c, float d) {
  // Each instruction shifts what it is given up by two bytes, and puts its second value lowest.
  const auto push = [](float high, float low, uint32_t earlier) {
    uint32_t word;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;"
        : "=r"(word)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)), "r"(earlier));
    return word;
  };
  return push(b, a, push(d, c, 0));
}

// Rounds `element(0)` to `element(kSize - 1)`, and stores them in one access, at a multiple of kSize bytes.
template <int kSize, class T, class Element>
__device__ __forceinline__ void store_fp8(T* target, const Element& element) {
  static_assert(kSize == 1 || kSize == 4 || kSize == 8);
  const auto word = [&](int at) {
    return pack_fp8_pair<T>(element(at), element(at + 1)) | pack_fp8_pair<T>(element(at + 2), element(at + 3))
                                                                << 16;
  };
  if constexpr (kSize == 1) {
    target->bits = static_cast<uint8_t>(pack_fp8_pair<T>(element(0), 0.f));
  } else if constexpr (kSize == 4) {
    *reinterpret_cast<uint32_t*>(target) = word(0);
  } else {
    *reinterpret_cast<uint2*>(target) = make_uint2(word(0), word(4));
  }
}

}  // namespace kernrt
