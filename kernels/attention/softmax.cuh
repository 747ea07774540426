// The online softmax and the mask, on 16 rows in the tensor cores' layout. Every mainloop shares these.
#pragma once

#include "kernels/common/approximate.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/tensor_core.cuh"

namespace kernrt::attention {

// 16 rows of kColumns. `values[group][2 * half + i]` is row lane_row(half), column 8 * group + lane_column()
// + i.
template <int kColumns>
struct Fragment {
  float values[kColumns / 8][4];
};

__device__ __forceinline__ int lane_row(int half) { return lane_id() / 4 + 8 * half; }
__device__ __forceinline__ int lane_column() { return lane_id() % 4 * 2; }

// Hides, in one of this lane's two rows, the columns from `visible` on.
template <int kKeys>
__device__ __forceinline__ void mask_row(Fragment<kKeys>& scores, int half, int visible) {
  visible -= lane_column();
#pragma unroll
  for (int group = 0; group < kKeys / 8; ++group) {
    if (8 * group >= visible) scores.values[group][2 * half] = -INFINITY;
    if (8 * group + 1 >= visible) scores.values[group][2 * half + 1] = -INFINITY;
  }
}

// What to subtract from scores before exp2. A row that has seen no key must not compute -inf minus -inf.
__device__ __forceinline__ float exponent_base(float peak) { return peak == -INFINITY ? 0.f : peak; }

// What normalises a row. NaN stays NaN, and a row that saw no key gives zeros.
__device__ __forceinline__ float inverse_mass(float mass) {
  return mass == 0.f ? 0.f : approximate_reciprocal(mass);
}

template <int kDim>
struct OnlineSoftmax {
  Fragment<kDim> sums{};
  float peak[2] = {-INFINITY, -INFINITY};  // in base-2 units
  float mass[2] = {};                      // this lane's part, until finish()

  // Turns scores into weights, and rescales what has been summed so far.
  template <int kKeys>
  __device__ __forceinline__ void update(Fragment<kKeys>& scores, float scale_log2) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = peak[half];
#pragma unroll
      for (auto& group : scores.values) {
        // Not fused with the subtraction: the peak's own exponent must be exactly 0, however large it is.
        group[2 * half] = __fmul_rn(group[2 * half], scale_log2);
        group[2 * half + 1] = __fmul_rn(group[2 * half + 1], scale_log2);
        highest = fmaxf(highest, fmaxf(group[2 * half], group[2 * half + 1]));
      }
      highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, 2));
      const float base = exponent_base(highest), decay = approximate_exp2(peak[half] - base);
      peak[half] = highest;
      mass[half] *= decay;
#pragma unroll
      for (auto& group : scores.values) {
        group[2 * half] = approximate_exp2(group[2 * half] - base);
        group[2 * half + 1] = approximate_exp2(group[2 * half + 1] - base);
        mass[half] += group[2 * half] + group[2 * half + 1];
      }
#pragma unroll
      for (auto& group : sums.values) {
        group[2 * half] *= decay;
        group[2 * half + 1] *= decay;
      }
    }
  }

  // `poisoned` rows come out NaN.
  __device__ __forceinline__ void finish(bool poisoned) {
#pragma unroll
    for (float& total : mass) {
      total += __shfl_xor_sync(kAllLanes, total, 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      if (poisoned) total = NAN;
    }
  }
};

// Four columns of one row over some of its keys. Adding two gives the state over the keys of both.
struct ColumnState {
  float4 sums{};
  float peak = -INFINITY, mass = 0.f;

  template <int kCount>
  __device__ __forceinline__ static ColumnState sum_of(const ColumnState (&parts)[kCount]) {
    ColumnState total;
#pragma unroll
    for (const ColumnState& part : parts) total.peak = fmaxf(total.peak, part.peak);
#pragma unroll
    for (const ColumnState& part : parts) {
      const float weight = approximate_exp2(part.peak - exponent_base(total.peak));
      total.sums.x += weight * part.sums.x;
      total.sums.y += weight * part.sums.y;
      total.sums.z += weight * part.sums.z;
      total.sums.w += weight * part.sums.w;
      total.mass += weight * part.mass;
    }
    return total;
  }

  __device__ __forceinline__ void add(const ColumnState& other) { *this = sum_of<2>({*this, other}); }

  // Adds the states of the lanes that are a multiple of `stride`, a power of two, away. The whole warp calls
  // it.
  __device__ __forceinline__ void add_lanes(int stride) {
    for (; stride < kWarpSize; stride *= 2) {
      auto get = [&](float value) { return __shfl_xor_sync(kAllLanes, value, stride); };
      add({{get(sums.x), get(sums.y), get(sums.z), get(sums.w)}, get(peak), get(mass)});
    }
  }

  __device__ __forceinline__ float4 normalised() const {
    const float factor = inverse_mass(mass);
    return {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
  }

  __device__ __forceinline__ float lse_log2() const { return peak + approximate_log2(mass); }
};

}  // namespace kernrt::attention
