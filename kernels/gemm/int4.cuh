// Dequantises 4-bit weights in registers, into the pairs that a tensor core takes.
//
// A value set into the low bits of a power of two whose last place is 1 reads as that power plus the value.
// The power plus any int8 zero point is exact in the type too, and so is the difference of the two. Only the
// multiplication by the scale rounds.
#pragma once

#include "kernels/common/convert.cuh"
#include "kernels/common/pair_math.cuh"

namespace kernrt::gemm {

template <class T>
inline constexpr int kInt4Bias = std::is_same_v<T, Half> ? 1024 : 128;
template <class T>
inline constexpr uint32_t kInt4BiasPair = std::is_same_v<T, Half> ? 0x64006400 : 0x43004300;

// The scale in the low half, and the biased zero point in the high half.
template <class T>
__device__ __forceinline__ uint32_t int4_terms(T scale, int zero) {
  return pack_pair_in_range<T>(0.f, static_cast<float>(kInt4Bias<T> + zero)) | scale.bits;
}

// Of word w of a run, the values at depths 2 * w + 8 * p and the next, for p from 0 to 3.
template <class T>
__device__ __forceinline__ uint32_t dequantize_pair(uint32_t word, int p, uint32_t terms) {
  const uint32_t biased = mask_and_set(word >> 4 * p, 0x000f000f, kInt4BiasPair<T>);
  return multiply_pairs<T>(subtract_pairs<T>(biased, repeat_half<true>(terms)), repeat_half<false>(terms));
}

}  // namespace kernrt::gemm
