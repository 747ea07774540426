// Vectors for the CPU kernels, in GCC's portable extensions.
//
// The width is the same on every CPU, and with it the order of every reduction. It is AVX2's, since GCC keeps
// a vector that is wider than the machine's registers in memory.
#pragma once

#include <cstring>
#include <initializer_list>

#include "kernels/common/dtype.h"

namespace kernrt::simd {

inline constexpr int kLanes = 8;

// These have C's operators, lane by lane. A scalar operand stands for all lanes, and `a < b ? c : d` selects.
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

inline constexpr Ints kLaneIndex = {0, 1, 2, 3, 4, 5, 6, 7};

inline Floats splat(float value) { return value - Floats{}; }

inline Floats abs(Floats values) { return Floats(Words(values) & 0x7fffffff); }

// Both give `a` where either is NaN.
inline Floats max(Floats a, Floats b) { return b > a ? b : a; }
inline Floats min(Floats a, Floats b) { return b < a ? b : a; }

namespace detail {

using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using ShortPairs = uint16_t __attribute__((vector_size(4 * kLanes)));

// Shuffles, since GCC compiles __builtin_convertvector half a register at a time.
inline Words widen(Shorts bits) {
  return Words(__builtin_shufflevector(bits, Shorts{}, 0, 8, 1, 8, 2, 8, 3, 8, 4, 8, 5, 8, 6, 8, 7, 8));
}
inline Shorts narrow(Words bits) {
  return __builtin_shufflevector(ShortPairs(bits), ShortPairs(bits), 0, 2, 4, 6, 8, 10, 12, 14);
}

// The fp16 conversions never form a denormal fp32, which the thread might flush.
inline Floats from_half(Words bits) {
  const Ints shifted = Ints(bits & 0x7fff) << 13;
  const Ints normal = shifted + (112 << 23);
  const Ints denormal = Ints(Floats(normal + (1 << 23)) - 0x1p-14f);
  const Ints finite = shifted < (1 << 23) ? denormal : normal;
  const Ints magnitude = shifted >= (31 << 23) ? normal + (112 << 23) : finite;
  return Floats(Words(magnitude) | (bits & 0x8000) << 16);
}

inline Words to_half(Floats values) {
  const Floats magnitude = Floats(Words(values) & 0x7fffffff);
  const Floats limited = min(magnitude, splat(65504.f));
  const Words normal = (Words(limited) - (112 << 23) + 0xfff + (Words(limited) >> 13 & 1)) >> 13;
  const Words denormal = Words(limited + 0.5f) - Words(splat(0.5f));  // the addition rounds to units of 2^-24
  const Words number = (limited < 0x1p-14f ? denormal : normal) | (Words(values) >> 16 & 0x8000);
  return values == values ? number : 0x7fff;
}

inline Words to_bfloat16(Floats values) {
  constexpr float kLargest = 0x1.fep127f;
  const Words bits = Words(min(max(values, splat(-kLargest)), splat(kLargest)));
  return values == values ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}

using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// Both FP8 formats fit in fp16's fields.
template <class T>
Floats from_fp8(Bytes stored) {
  const Words bits = __builtin_convertvector(stored, Words);
  if constexpr (std::is_same_v<T, E5M2>) return from_half(bits << 8);
  return from_half((bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.f;
}

template <class T>
Bytes to_fp8(Floats values) {
  constexpr bool kIsE4M3 = std::is_same_v<T, E4M3>;
  constexpr int kBias = kIsE4M3 ? 7 : 15, kDropped = kIsE4M3 ? 20 : 21;
  constexpr float kLargest = kIsE4M3 ? 448.f : 57344.f, kLeastNormal = 1.f / (1 << (kBias - 1));
  constexpr float kRounder = kLeastNormal * (1 << kDropped);  // its last place is the least denormal
  const Floats limited = min(Floats(Words(values) & 0x7fffffff), splat(kLargest));
  const Words rebiased = Words(limited) - ((127 - kBias) << 23);
  const Words normal = (rebiased + ((1 << (kDropped - 1)) - 1) + (rebiased >> kDropped & 1)) >> kDropped;
  const Words denormal = Words(limited + kRounder) - Words(splat(kRounder));
  const Words number = (limited < kLeastNormal ? denormal : normal) | (Words(values) >> 24 & 0x80);
  return __builtin_convertvector(narrow(values == values ? number : 0x7f), Bytes);
}

// NaN becomes 0.
inline Bytes to_int8(Floats values) {
  constexpr float kRounder = 0x1.8p23f;  // leaves the integer in the low bits of the sum
  const Floats limited = min(max(values, splat(-128.f)), splat(127.f));
  const Words bits = Words((values == values ? limited : 0.f) + kRounder);
  return __builtin_convertvector(narrow(bits), Bytes);
}

template <class Combine>
float fold(Floats values, Combine combine) {
  values = combine(values, __builtin_shufflevector(values, values, 4, 5, 6, 7, 0, 1, 2, 3));
  values = combine(values, __builtin_shufflevector(values, values, 2, 3, 0, 1, 6, 7, 4, 5));
  return combine(values, __builtin_shufflevector(values, values, 1, 0, 3, 2, 5, 4, 7, 6))[0];
}

}  // namespace detail

// T is any storage type, at any address that suits it.
template <class T>
Floats load(const T* source) {
  std::conditional_t<sizeof(T) == 4, Floats,
                     std::conditional_t<sizeof(T) == 2, detail::Shorts, detail::Bytes>>
      stored;
  std::memcpy(&stored, source, sizeof stored);
  if constexpr (std::is_same_v<T, float>) {
    return stored;
  } else if constexpr (sizeof(T) == 1) {
    return detail::from_fp8<T>(stored);
  } else if constexpr (std::is_same_v<T, Half>) {
    return detail::from_half(detail::widen(stored));
  } else {
    return Floats(detail::widen(stored) << 16);
  }
}

// Rounds to nearest even. As on the GPU, the narrow types saturate, infinities too, and NaN stays NaN.
template <class T>
void store(T* target, Floats values) {
  if constexpr (std::is_same_v<T, float>) {
    std::memcpy(target, &values, sizeof values);
  } else if constexpr (std::is_same_v<T, int8_t>) {
    const detail::Bytes bits = detail::to_int8(values);
    std::memcpy(target, &bits, sizeof bits);
  } else if constexpr (sizeof(T) == 1) {
    const detail::Bytes bits = detail::to_fp8<T>(values);
    std::memcpy(target, &bits, sizeof bits);
  } else {
    const detail::Shorts bits =
        detail::narrow(std::is_same_v<T, Half> ? detail::to_half(values) : detail::to_bfloat16(values));
    std::memcpy(target, &bits, sizeof bits);
  }
}

// Reads the first `count` lanes, or all if there are fewer. The others are `fill`.
template <class T>
Floats load(const T* source, int64_t count, float fill = 0.f) {
  if (count >= kLanes) [[likely]] {
    return load(source);
  }
  T padded[kLanes] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) padded[lane] = source[lane];
  }
  return kLaneIndex < static_cast<int32_t>(count) ? load(padded) : splat(fill);
}

// Writes the first `count` lanes, or all if there are fewer.
template <class T>
void store(T* target, Floats values, int64_t count) {
  if (count >= kLanes) [[likely]] {
    return store(target, values);
  }
  T padded[kLanes];
  store(padded, values);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) target[lane] = padded[lane];
  }
}

// Calls `body(start, count)` for each vector of a row. `count` is the constant kLanes but for a last, partial
// one.
template <class Body>
void for_each_vector(int64_t width, const Body& body) {
  int64_t start = 0;
  for (; start + kLanes <= width; start += kLanes) body(start, kLanes);
  if (start < width) body(start, static_cast<int>(width - start));
}

inline float horizontal_sum(Floats values) {
  return detail::fold(values, [](Floats a, Floats b) { return a + b; });
}

// Of lanes that hold no NaN.
inline float horizontal_max(Floats values) { return detail::fold(values, max); }

// Within 2 units in the last place. exp(0) is 1, results under 2^-125 may be 0, and NaN stays NaN.
inline Floats exp(Floats x) {
  constexpr float kLowest = -86.7f, kRounder = 0x1.8p23f;
  const Floats limited = min(max(x, splat(kLowest)), splat(89.f));
  const Floats shifted = limited * 0x1.715476p0f + kRounder;  // holds round(x / ln 2) in its low bits
  const Floats twos = shifted - kRounder;
  // ln 2 in two parts, the first short enough for an exact product.
  const Floats rest = limited - twos * 0x1.62e4p-1f - twos * 0x1.7f7d1cp-20f;
  Floats series = rest * (1.f / 5040) + 1.f / 720;
  for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = series * rest + coefficient;
  // 2^128 is no float, so the power of two comes in two factors.
  const Floats half_power = Floats((Words(shifted) + 126) << 23);
  return x < kLowest ? 0.f : (series + series) * half_power;
}

// Runs `body()`, compiled with everything that it calls for the best instruction set of this CPU. Put it
// inside parallel_for's body and around the loops: what runs outside it has the baseline's instructions only.
#ifdef __x86_64__
namespace detail {

template <class Body>
[[gnu::flatten, gnu::target("avx2,fma,bmi2,avx512f,avx512vl,avx512bw,avx512dq")]] void run_v4(
    const Body& body) {
  body();
}

template <class Body>
[[gnu::flatten, gnu::target("avx2,fma,bmi2")]] void run_v3(const Body& body) {
  body();
}

}  // namespace detail

template <class Body>
void vectorised(const Body& body) {
  if (__builtin_cpu_supports("x86-64-v4")) return detail::run_v4(body);
  if (__builtin_cpu_supports("x86-64-v3")) return detail::run_v3(body);
  body();
}
#else
template <class Body>
[[gnu::flatten]] void vectorised(const Body& body) {
  body();
}
#endif

}  // namespace kernrt::simd
