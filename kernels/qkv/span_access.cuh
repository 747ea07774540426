// Moves a Span of a head between memory and a pack, kAccess elements at a time. kAccess divides the head's
// address and both ends of the span.
#pragma once

#include "kernels/common/pack.cuh"
#include "kernels/common/quantise.cuh"
#include "kernels/qkv/config.h"

namespace kernrt::qkv {

// Absent channels are zero.
template <int kAccess, class T>
__device__ __forceinline__ Pack<T> load_span(const T* head, Span span) {
  const T* source = head + span.start;
  if constexpr (kAccess == kFullPack<T>) {
    return span.count > 0 ? Pack<T>::load(source) : Pack<T>{};
  } else if constexpr (kAccess == 1) {
    return Pack<T>::load_up_to(source, span.count, false);
  } else {
    static_assert(2 * kAccess == kFullPack<T>);
    const uint2* halves = reinterpret_cast<const uint2*>(source);
    const uint2 low = span.count > 0 ? halves[0] : uint2{}, high = span.count > kAccess ? halves[1] : uint2{};
    return {low.x, low.y, high.x, high.y};
  }
}

template <int kAccess, class T>
__device__ __forceinline__ void store_span(T* head, Span span, Pack<T> pack) {
  T* target = head + span.start;
  if constexpr (kAccess == kFullPack<T>) {
    if (span.count > 0) pack.store(target);
  } else if constexpr (kAccess == 1) {
    pack.store_up_to(target, span.count, false);
  } else {
    uint2* halves = reinterpret_cast<uint2*>(target);
    if (span.count > 0) halves[0] = make_uint2(pack.words[0], pack.words[1]);
    if (span.count > kAccess) halves[1] = make_uint2(pack.words[2], pack.words[3]);
  }
}

template <int kAccess, class Stored, int kSize>
__device__ __forceinline__ void store_fp8_span(Stored* head, Span span, const float (&values)[kSize]) {
#pragma unroll
  for (int first = 0; first < kSize; first += kAccess) {
    if (first >= span.count) continue;
    store_fp8<kAccess>(head + span.start + first, [&](int at) { return values[first + at]; });
  }
}

}  // namespace kernrt::qkv
