// What a lane does to its two packs of a head: the norm, the rotation, and the division by a cache's scale.
#pragma once

#include "kernels/cache/fp8_divisor.h"
#include "kernels/cache/quotient.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/qkv/span_access.cuh"
#include "kernels/rope/rotation.cuh"

namespace kernrt::qkv {

template <class T>
struct LanePacks {
  Pack<T> first, second;
};

// The sum over the blockDim.x lanes of a group, in an order that their number alone decides. Every thread of
// the CTA calls it. `warp_sums` is shared memory that no other call uses.
template <class T>
__device__ __forceinline__ float sum_of_squares(LanePacks<T> packs, float* warp_sums) {
  float sum = 0.f;
#pragma unroll
  for (int at = 0; at < kFullPack<T>; ++at) {
    sum = fmaf(packs.second[at], packs.second[at], fmaf(packs.first[at], packs.first[at], sum));
  }
#pragma unroll 1
  for (int distance = lesser<int>(blockDim.x, kWarpSize) / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  if (blockDim.x <= kWarpSize) return sum;

  const int warps = blockDim.x / kWarpSize;
  float* group_sums = warp_sums + threadIdx.y * warps;
  if (lane_id() == 0) group_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = 0.f;
#pragma unroll 1
  for (int warp = 0; warp < warps; ++warp) sum += group_sums[warp];
  return sum;
}

template <class T>
__device__ __forceinline__ Pack<T> normalised(Pack<T> pack, float scale, Pack<T> weight, float offset) {
  return Pack<T>::of([&](int at) { return pack[at] * scale * (weight[at] + offset); });
}

// A token's, in shared memory. Those beyond its last pair are unset, and meet only channels that are not
// stored.
struct Rotations {
  alignas(kPackBytes) float cosines[kMaxDim / 2], sines[kMaxDim / 2];
};

// Read as vectors, since single values would meet bank conflicts.
template <int kCount, int kAlignment>
struct alignas(lesser(4 * kAlignment, kPackBytes)) Factors {
  float values[kCount];

  __device__ __forceinline__ static Factors at(const float* first) {
    return *reinterpret_cast<const Factors*>(first);
  }
};

template <class T>
__device__ __forceinline__ LanePacks<T> rotate_halves(LanePacks<T> packs, const Rotations& rotations,
                                                      int start) {
  using Vector = Factors<kFullPack<T>, kFullPack<T>>;
  const Vector cosine = Vector::at(rotations.cosines + start), sine = Vector::at(rotations.sines + start);
  const auto turn = [&](Pack<T> own, Pack<T> other, bool is_second) {
    return Pack<T>::of([&](int at) {
      return rope::rotated(own[at], other[at], cosine.values[at], sine.values[at], is_second);
    });
  };
  return {turn(packs.first, packs.second, false), turn(packs.second, packs.first, true)};
}

template <int kAccess, class T>
__device__ __forceinline__ Pack<T> rotate_neighbours(Pack<T> pack, const Rotations& rotations, int start) {
  using Vector = Factors<kFullPack<T> / 2, greater(kAccess / 2, 1)>;
  const Vector cosine = Vector::at(rotations.cosines + start / 2),
               sine = Vector::at(rotations.sines + start / 2);
  return Pack<T>::of([&](int at) {
    return rope::rotated(pack[at], pack[at ^ 1], cosine.values[at / 2], sine.values[at / 2], at % 2);
  });
}

template <int kAccess, class T>
__device__ __forceinline__ void store_quotients(void* head, DType cache_dtype, Span span, Pack<T> pack,
                                                float scale) {
  if (span.count <= 0) return;
  float quotients[kFullPack<T>];
  if (is_fp8(cache_dtype) && cache::Fp8Divisor::takes(scale)) {
    const cache::Fp8Divisor divisor(scale);
#pragma unroll
    for (int at = 0; at < kFullPack<T>; ++at) quotients[at] = divisor.quotient(pack[at]);
  } else {
#pragma unroll
    for (int at = 0; at < kFullPack<T>; ++at) quotients[at] = cache::quotient<T>(pack[at], scale);
  }
  if (is_fp8(cache_dtype)) {
    with_fp8_format(cache_dtype, [&]<class Stored>(Stored) {
      store_fp8_span<kAccess>(static_cast<Stored*>(head), span, quotients);
    });
  } else {
    store_span<kAccess>(static_cast<T*>(head), span, Pack<T>::of([&](int at) { return quotients[at]; }));
  }
}

}  // namespace kernrt::qkv
