// The special-function unit's instructions, without the scaling that CUDA adds for denormals.
#pragma once

#include <cstdint>

namespace kernrt {

// Within 2 units in the last place.
__device__ __forceinline__ float approximate_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Within 2^-22, which near x = 1 is absolute and not relative.
__device__ __forceinline__ float approximate_log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Within 1 unit in the last place.
__device__ __forceinline__ float approximate_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Within 2^-11, relative.
__device__ __forceinline__ float approximate_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// (cosine, sine) within 2^-20, of an angle of phase / 2^32 turns.
__device__ __forceinline__ float2 approximate_turn(int32_t phase) {
  // The phase becomes a mantissa, which spares the unit a conversion.
  const float angle = (__uint_as_float(static_cast<uint32_t>(phase) >> 9 ^ 0x3fc00000) - 1.5f) * 6.28318531f;
  return {__cosf(angle), __sinf(angle)};
}

}  // namespace kernrt
