// What a variant's code finds in scope, alike on both devices.
#pragma once

#include <cmath>

#include "kernels/common/scalar.h"

#ifdef __CUDACC__
#include "kernels/common/approximate.cuh"
#endif

namespace kernrt::attention {

// A tensor that a variant reads. Kernels also call a variant on rows and keys that they then discard, so
// every index is clamped to its axis.
template <class T, int kAxes>
struct ExtraArray {
  const T* data;
  int64_t strides[kAxes + 1];
  int32_t last_indices[kAxes + 1];

  KERNRT_HD int32_t size(int axis) const { return last_indices[axis] + 1; }

  template <class... Index>
  KERNRT_HD auto operator()(Index... indices) const {
    static_assert(sizeof...(Index) == kAxes, "a tensor takes one index for each of its axes");
    static_assert((std::is_integral_v<Index> && ...), "a tensor's indices must be integers");
    const T* element = data;
    [[maybe_unused]] int axis = 0;
    ((element = advanced(element, axis++, indices)), ...);
    if constexpr (std::is_arithmetic_v<T>) {
      return *element;
    } else {
      return as_float(*element);
    }
  }

 private:
  template <class Index>
  KERNRT_HD uint32_t within(int axis, Index index) const {
    using Promoted = decltype(index + 0);
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<Promoted, int32_t>) return __vimin_s32_relu(index, last_indices[axis]);
#endif
    return static_cast<uint32_t>(clamped<Promoted>(index, 0, last_indices[axis]));
  }

  template <class Index>
  KERNRT_HD const T* advanced(const T* element, int axis, Index index) const {
    if (axis < kAxes - 1) return element + within(axis, index) * strides[axis];
#ifdef __CUDA_ARCH__
    // Left alone, the compiler adds the offsets first, which takes three times the instructions.
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(element) : "r"(within(axis, index)), "n"(sizeof(T)));
    __builtin_assume(__isGlobal(element));
    return element;
#else
    return element + within(axis, index);
#endif
  }
};

namespace variant_scope {

using std::abs, std::exp, std::exp2, std::floor, std::log, std::log2, std::sqrt;

template <class A, class B>
KERNRT_HD auto min(A a, B b) {
  return lesser<std::common_type_t<A, B>>(a, b);
}

template <class A, class B>
KERNRT_HD auto max(A a, B b) {
  return greater<std::common_type_t<A, B>>(a, b);
}

template <class A, class B, class C>
KERNRT_HD auto clamp(A value, B low, C high) {
  return min(max(value, low), high);
}

#ifdef __CUDA_ARCH__
inline constexpr float kSigmoidExponent = -1.44269504f, kTanhExponent = 2.88539008f;

KERNRT_HD float logistic_of_exponent(float x) { return approximate_reciprocal(1.f + approximate_exp2(x)); }
#endif

KERNRT_HD float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return logistic_of_exponent(kSigmoidExponent * x);
#else
  return 1.f / (1.f + std::exp(-x));
#endif
}

// The GPU's own has only 11 bits, which a cap of 50 would turn into a visible factor of a weight.
KERNRT_HD float tanh(float x) {
#ifdef __CUDA_ARCH__
  return fmaf(logistic_of_exponent(kTanhExponent * x), -2.f, 1.f);
#else
  return std::tanh(x);
#endif
}

}  // namespace variant_scope
}  // namespace kernrt::attention
