// Conversions between fp32 and the storage types on the GPU. Stores round to nearest and saturate.
#pragma once

#include <cuda_fp16.h>

#include "kernels/common/dtype.h"

namespace kernrt {

__device__ __forceinline__ float to_float(float value) { return value; }
__device__ __forceinline__ float to_float(Half value) { return __half2float(__ushort_as_half(value.bits)); }
__device__ __forceinline__ float to_float(BFloat16 value) {
  return __uint_as_float(uint32_t{value.bits} << 16);
}

// Two 16-bit values in one register, `low` at the lower address.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// For values known to be in range: saturation costs further instructions.
template <class T>
__device__ __forceinline__ uint32_t pack_pair_in_range(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The two FP8 values in a word's low or high half, as fp16.
template <class Stored>
__device__ __forceinline__ uint32_t fp8_to_halves(uint32_t word, bool high) {
  const uint32_t spread = __byte_perm(word, 0, high ? 0x3424 : 0x1404);
  if constexpr (std::is_same_v<Stored, E5M2>) return spread;
  uint32_t halves;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(high ? word >> 16 : word)));
#else
  // Only NaN carries into the top bit of the exponent. Multiplying by 256 makes up for the bias.
  const uint32_t magnitude = spread >> 1 & 0x3f803f80;
  const uint32_t small = (spread & 0x80008000) | magnitude | (magnitude + 0x00800080 & 0x40004000);
  asm("mul.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(small), "r"(0x5c005c00));
#endif
  return halves;
}

// Four FP8 values as two pairs of T, exactly.
template <class T, class Stored>
__device__ __forceinline__ uint2 widen_quad(uint32_t word) {
  auto pair = [&](bool high) {
    const uint32_t halves = fp8_to_halves<Stored>(word, high);
    if constexpr (std::is_same_v<T, Half>) return halves;
    const float2 values = __half22float2(*reinterpret_cast<const __half2*>(&halves));
    return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
  };
  return {pair(false), pair(true)};
}

// Calls `body(Stored{})`.
template <class Body>
__device__ __forceinline__ void with_fp8_format(DType dtype, Body body) {
  dtype == DType::kE4M3 ? body(E4M3{}) : body(E5M2{});
}

template <class T>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
  return {to_float(T{static_cast<uint16_t>(pair)}), to_float(T{static_cast<uint16_t>(pair >> 16)})};
}

// For the odd value whose type is known only at run time.
__device__ __forceinline__ float load_float(const void* array, int64_t index, DType dtype) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(array)[index];
  const uint16_t bits = static_cast<const uint16_t*>(array)[index];
  return dtype == DType::kFloat16 ? to_float(Half{bits}) : to_float(BFloat16{bits});
}

}  // namespace kernrt
