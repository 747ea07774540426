// What host and device code share: the function qualifier and small integer helpers.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define KERNRT_HD __host__ __device__ __forceinline__
#else
#define KERNRT_HD inline
#endif

namespace kernrt {

template <class T, class U>
KERNRT_HD constexpr T ceil_div(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
KERNRT_HD constexpr T round_up(T value, U multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

// By value, unlike std::min and std::max, so that device code can pass them host constants.
template <class T>
KERNRT_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
KERNRT_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
KERNRT_HD constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

}  // namespace kernrt
