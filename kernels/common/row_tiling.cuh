// A RowTiling as a launch, and as its threads see it.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/row_tiling.h"

namespace kernrt {

inline LaunchShape launch_shape(const RowTiling& tiling, int shared_bytes = 0) {
  return {.grid = dim3(tiling.tiles, tiling.grid_y, tiling.grid_z),
          .block = dim3(tiling.lanes, tiling.rows_per_cta),
          .shared_bytes = shared_bytes};
}

// May lie beyond the last row, and then beyond 2^31.
__device__ __forceinline__ uint32_t this_row() {
  return (blockIdx.z * gridDim.y + blockIdx.y) * blockDim.y + threadIdx.y;
}

// May lie beyond the row's last item.
__device__ __forceinline__ int64_t this_item() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// The sum over a row's lanes, in each of them, and in an order that their number alone decides. Every thread
// of the CTA calls it, once in a kernel for each kTurn.
template <int kTurn = 0>
__device__ __forceinline__ float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    const float other = __shfl_xor_sync(kAllLanes, value, distance);
    if (distance < blockDim.x) value += other;
  }
  if (blockDim.x <= kWarpSize) return value;

  __shared__ float warp_sums[kWarpSize];
  const int warps = blockDim.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  float* row_sums = warp_sums + threadIdx.y * warps;
  if (lane == 0) row_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = lane < warps ? row_sums[lane] : 0.f;
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

}  // namespace kernrt
