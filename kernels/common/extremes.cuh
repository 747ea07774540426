// Maxima and minima that keep NaN, which fmaxf and fminf drop.
#pragma once

#include "kernels/common/launch.cuh"

namespace kernrt {

__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// The functions below take magnitudes. Their bits order as they do, with NaN above infinity.

__device__ __forceinline__ float max_over_warp(float magnitude) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(magnitude)));
}

// Replaces each magnitude by its maximum over `lanes` neighbours: a power of two, up to a warp.
template <int kCount>
__device__ __forceinline__ void max_over_neighbours(float (&magnitudes)[kCount], int lanes) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (float& each : magnitudes) each = max_or_nan(each, __shfl_xor_sync(kAllLanes, each, distance));
  }
}

// Over `lanes` neighbours as above, or else over all of blockDim.x. Every thread of the CTA calls it, and
// with more lanes than a warp's, once in a kernel.
__device__ __forceinline__ float max_over_lanes(float magnitude, int lanes) {
  if (lanes <= kWarpSize) {
    float one[] = {magnitude};
    max_over_neighbours(one, lanes);
    return one[0];
  }
  __shared__ float warp_maxima[kWarpSize];
  const int warps = blockDim.x / kWarpSize;
  float* row_maxima = warp_maxima + threadIdx.y * warps;
  magnitude = max_over_warp(magnitude);
  if (lane_id() == 0) row_maxima[threadIdx.x / kWarpSize] = magnitude;
  __syncthreads();
  return max_over_warp(lane_id() < warps ? row_maxima[lane_id()] : 0.f);
}

}  // namespace kernrt
