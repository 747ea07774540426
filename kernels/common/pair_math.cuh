// Arithmetic on two 16-bit values in one register. Each function rounds once, and is never contracted.
#pragma once

#include "kernels/common/dtype.h"

namespace kernrt {

// (word & mask) | bits. The compiler makes two instructions of that expression if both are constants.
__device__ __forceinline__ uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

// A word's low or high half, twice. In this form it becomes an operand's modifier, and costs nothing.
template <bool kHigh>
__device__ __forceinline__ uint32_t repeat_half(uint32_t word) {
  uint32_t pair;
  if constexpr (kHigh) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(pair) : "r"(word));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(pair) : "r"(word));
  }
  return pair;
}

template <class T>
__device__ __forceinline__ uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  uint32_t difference;
  if constexpr (std::is_same_v<T, Half>) {
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
#else
    asm("fma.rn.bf16x2 %0, %2, %3, %1;" : "=r"(difference) : "r"(a), "r"(b), "r"(0xbf80bf80));  // b * -1 + a
#endif
  }
  return difference;
}

template <class T>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  if constexpr (std::is_same_v<T, Half>) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));  // a * b + -0
#endif
  }
  return product;
}

}  // namespace kernrt
