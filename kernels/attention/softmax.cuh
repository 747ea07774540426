// The online softmax and the mask, on 16 rows in the tensor cores' layout. Every mainloop shares these.
#pragma once

#include "kernels/attention/params.h"
#include "kernels/common/approximate.cuh"
#include "kernels/common/convert.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/tensor_core.cuh"

namespace kernrt::attention {

// 16 rows of kColumns. `values[group][2 * half + i]` is row lane_row(half), column 8 * group + lane_column()
// + i.
template <int kColumns>
struct Fragment {
  float values[kColumns / 8][4];

  // This lane's kColumns / 2 values, in the order of `values`.
  __device__ __forceinline__ float& operator[](int at) { return values[at / 4][at % 4]; }
};

__device__ constexpr int half_of(int at) { return at % 4 / 2; }

__device__ __forceinline__ int lane_row(int half) { return lane_id() / 4 + 8 * half; }
__device__ __forceinline__ int lane_column() { return lane_id() % 4 * 2; }

// Hides, in one of this lane's two rows, the columns from `visible` on.
template <int kKeys>
__device__ __forceinline__ void mask_row(Fragment<kKeys>& scores, int half, int visible) {
  // As bits, several of which one instruction turns into predicates.
  const int shown = (visible >> 3) * 2 + clamped((visible & 7) - lane_column(), 0, 2);
#pragma unroll
  for (int first = 0; first < kKeys / 4; first += 32) {
    const uint32_t hidden = __funnelshift_lc(0, ~0u, greater(shown - first, 0));
#pragma unroll
    for (int at = first; at < lesser(first + 32, kKeys / 4); ++at) {
      if (hidden & 1u << (at - first)) scores.values[at / 2][2 * half + at % 2] = -INFINITY;
    }
  }
}

// Where the keys of a long item end for one of its rows.
__device__ __forceinline__ int visible_to_row(const RunParams& params, const WorkItem& item, int row) {
  return lesser(item.key_end,
                visible_keys(item.request, params.group.quotient(item.row_begin + row), params.shape.causal));
}

template <int kKeys>
__device__ __forceinline__ void mask_long_rows(const RunParams& params, const WorkItem& item, int first_row,
                                               int first_key, Fragment<kKeys>& scores) {
  const int row = first_row + lane_id_afresh() / 4;
  mask_row(scores, 0, visible_to_row(params, item, row) - first_key);
  mask_row(scores, 1, visible_to_row(params, item, row + 8) - first_key);
}

// Of the four lanes that share a row.
__device__ __forceinline__ float greatest_in_quad(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// What to subtract from scores before exp2. A row that has seen no key must not compute -inf minus -inf.
__device__ __forceinline__ float exponent_base(float peak) { return peak == -INFINITY ? 0.f : peak; }

// What normalises a row. NaN stays NaN, and a row that saw no key gives zeros.
__device__ __forceinline__ float inverse_mass(float mass) {
  return mass == 0.f ? 0.f : approximate_reciprocal(mass);
}

// Of this lane's two rows: the sum of their weights, and the exponent, in base 2, that a weight of 1 stands
// for.
struct alignas(16) RowTotals {
  float peak[2], mass[2];
};

// Weights are taken relative to a peak that is allowed to lag behind the greatest score. It rarely has to
// move, so most blocks need no exchange between lanes and no rescaling of the sums.
template <int kDim>
struct OnlineSoftmax {
  // Weights stay under 2^kMaxLag, far inside fp16's range.
  static constexpr float kMaxLag = 6.f;
  // Beyond this the rounding of peak * scale would itself be a visible factor, so the peak is subtracted
  // first.
  static constexpr float kMaxFusedPeak = 1 << 16;

  Fragment<kDim> sums{};
  float peak[2] = {-INFINITY, -INFINITY};  // a score, before scaling
  float mass[2] = {};                      // this lane's part
  float decay[2];

  // Turns scores into weights. If it returns true, as it does for a whole warp or not at all, rescale() is
  // due.
  template <int kKeys>
  __device__ __forceinline__ bool weigh(Fragment<kKeys>& scores, float scale_log2) {
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]}, offset[2];
#pragma unroll
    for (int at = 4; at < kKeys / 2; ++at) chains[at % 4] = fmaxf(chains[at % 4], scores[at]);
    float highest[2] = {fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3])};
    bool moves = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      offset[half] = peak[half] * scale_log2;
      moves |= highest[half] * scale_log2 - offset[half] > kMaxLag | fabsf(offset[half]) > kMaxFusedPeak;
    }
    moves = __any_sync(kAllLanes, moves);
    if (moves) {
      float base[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float moved = fmaxf(peak[half], greatest_in_quad(highest[half]));
        base[half] = exponent_base(moved);
        decay[half] = approximate_exp2((peak[half] - base[half]) * scale_log2);
        peak[half] = moved;
        mass[half] *= decay[half];
        offset[half] = 0.f;
      }
#pragma unroll
      for (int at = 0; at < kKeys / 2; ++at) scores[at] -= base[half_of(at)];
    }
#pragma unroll
    for (int at = 0; at < kKeys / 2; ++at) {
      scores[at] = approximate_exp2(fmaf(scores[at], scale_log2, -offset[half_of(at)]));
      mass[half_of(at)] += scores[at];
    }
    return moves;
  }

  // The same as weigh, but it looks for no maximum: a weight that is too great shows in the sum. If it
  // returns false, as it does for a whole warp or not at all, the scores are lost and nothing else has
  // changed.
  template <class T, int kKeys>
  __device__ __forceinline__ bool try_weigh(Fragment<kKeys>& scores, float scale_log2) {
    // Within fp16's range. bf16 has room to fail more rarely, and to leave the sums most of theirs.
    constexpr float kMaxSum = std::is_same_v<T, Half> ? 0x1p15f : 0x1p30f;
    const float offset[2] = {peak[0] * scale_log2, peak[1] * scale_log2};
    float added[2];
#pragma unroll
    for (int at = 0; at < kKeys / 2; ++at) {
      scores[at] = approximate_exp2(fmaf(scores[at], scale_log2, -offset[half_of(at)]));
      added[half_of(at)] = at == 0 || at == 2 ? scores[at] : added[half_of(at)] + scores[at];
    }
    const bool moderate = fmaxf(fabsf(offset[0]), fabsf(offset[1])) <= kMaxFusedPeak;
    if (!__all_sync(kAllLanes, moderate & (added[0] + added[1] <= kMaxSum))) return false;
    mass[0] += added[0];
    mass[1] += added[1];
    return true;
  }

  __device__ __forceinline__ void rescale() {
#pragma unroll
    for (int at = 0; at < kDim / 2; ++at) sums[at] *= decay[half_of(at)];
  }

  __device__ __forceinline__ RowTotals totals(float scale_log2) const {
    RowTotals totals;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float pair = mass[half] + __shfl_xor_sync(kAllLanes, mass[half], 1);
      totals.mass[half] = pair + __shfl_xor_sync(kAllLanes, pair, 2);
      totals.peak[half] = __fmul_rn(peak[half], scale_log2);
    }
    return totals;
  }

  // Begins other rows, with the greatest of their first eight scores as a peak for try_weigh. The sums are
  // left for the caller to read and clear.
  template <int kKeys>
  __device__ __forceinline__ void restart_from(Fragment<kKeys>& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak[half] = greatest_in_quad(fmaxf(scores[2 * half], scores[2 * half + 1]));
      mass[half] = 0.f;
    }
  }
};

// Rounds weights into the form that the tensor cores take as a left operand, 16 keys at a time.
template <class T, int kKeys>
__device__ __forceinline__ void pack_weights(uint32_t (&packed)[kKeys / 16][4],
                                             const Fragment<kKeys>& weights) {
#pragma unroll
  for (int at = 0; at < kKeys / 4; ++at) {
    const float* pair = &weights.values[at / 2][at % 2 * 2];
    packed[at / 4][at % 4] = pack_pair_in_range<T>(pair[0], pair[1]);
  }
}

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
