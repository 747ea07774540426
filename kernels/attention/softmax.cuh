// The online softmax, on 16 rows in the tensor cores' layout. Every mainloop shares these.
#pragma once

#include "kernels/attention/variant.h"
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

// Of the four lanes that share a row.
__device__ __forceinline__ float greatest_in_quad(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

__device__ __forceinline__ float sum_in_quad(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// Of this lane's scores in each of its two rows.
template <int kKeys>
__device__ __forceinline__ void find_highest(Fragment<kKeys>& scores, float (&highest)[2]) {
  float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
  for (int at = 4; at < kKeys / 2; ++at) chains[at % 4] = fmaxf(chains[at % 4], scores[at]);
  highest[0] = fmaxf(chains[0], chains[1]);
  highest[1] = fmaxf(chains[2], chains[3]);
}

// What to subtract from scores before exp2. A row that has seen no key must not compute -inf minus -inf.
__device__ __forceinline__ float exponent_base(float peak) { return peak == -INFINITY ? 0.f : peak; }

// Without a softmax the scores are the weights. Every peak is then 0, so that states add up, and a mass only
// carries NaN.
inline constexpr float kFirstPeak = Variant::kHasSoftmax ? -INFINITY : 0.f;

// NaN stays NaN, and a row that saw no key gives zeros.
__device__ __forceinline__ RowEnd row_end(float peak, float mass) {
  if constexpr (!Variant::kHasSoftmax) return {isnan(mass) ? mass : 1.f, 0.f};
  return {mass == 0.f ? 0.f : approximate_reciprocal(mass), peak + approximate_log2(mass)};
}

// The RowTotal of each of this lane's two rows.
struct alignas(16) RowTotals {
  float peak[2], mass[2];
};

// Of the first row in even lanes and the second in odd ones, from this lane's part of each row's mass.
__device__ __forceinline__ RowTotal total_of_own_row(const float (&peak)[2], const float (&mass)[2]) {
  const bool odd = lane_id_afresh() % 2;
  const float pair = (odd ? mass[1] : mass[0]) + __shfl_xor_sync(kAllLanes, odd ? mass[0] : mass[1], 1);
  return {odd ? peak[1] : peak[0], pair + __shfl_xor_sync(kAllLanes, pair, 2)};
}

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
  float peak[2] = {kFirstPeak, kFirstPeak};  // a score, before scaling
  float mass[2] = {};                        // this lane's part
  float decay[2];

  // Turns scores into weights. If it returns true, as it does for a whole warp or not at all, rescale() is
  // due. No row's bits depend on another's, and a block that a row does not see leaves it unchanged.
  template <int kKeys>
  __device__ __forceinline__ bool weigh(Fragment<kKeys>& scores, float scale_log2) {
    float offset[2];
    const bool moves = move_peaks(scores, scale_log2, offset);
    exponentiate(scores, scale_log2, offset);
    return moves;
  }

  // The two halves of weigh. The second has no branch, so it can share its time with a product.
  template <int kKeys>
  __device__ __forceinline__ bool move_peaks(Fragment<kKeys>& scores, float scale_log2, float (&offset)[2]) {
    if (!Variant::kHasSoftmax) return false;
    float highest[2];
    find_highest(scores, highest);
    auto outruns = [&](float score, int half) { return (score - peak[half]) * scale_log2 > kMaxLag; };
    bool moves = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      offset[half] = peak[half] * scale_log2;
      moves |= outruns(highest[half], half) | fabsf(offset[half]) > kMaxFusedPeak;
    }
    moves = __any_sync(kAllLanes, moves);
    if (moves) {
      float subtracted[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float top = greatest_in_quad(highest[half]), moved = outruns(top, half) ? top : peak[half];
        const float base = exponent_base(moved);
        decay[half] = approximate_exp2((peak[half] - base) * scale_log2);
        peak[half] = moved;
        mass[half] = __fmul_rn(mass[half], decay[half]);
        const bool fuses = fabsf(base * scale_log2) <= kMaxFusedPeak;
        offset[half] = fuses ? base * scale_log2 : 0.f;
        subtracted[half] = fuses ? 0.f : base;
      }
#pragma unroll
      for (int at = 0; at < kKeys / 2; ++at) scores[at] = __fsub_rn(scores[at], subtracted[half_of(at)]);
    }
    return moves;
  }

  template <int kKeys>
  __device__ __forceinline__ void exponentiate(Fragment<kKeys>& scores, float scale_log2,
                                               const float (&offset)[2]) {
    if (!Variant::kHasSoftmax) return;
#pragma unroll
    for (int at = 0; at < kKeys / 2; ++at) {
      scores[at] = approximate_exp2(fmaf(scores[at], scale_log2, -offset[half_of(at)]));
      mass[half_of(at)] += scores[at];
    }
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
    return {{__fmul_rn(peak[0], scale_log2), __fmul_rn(peak[1], scale_log2)},
            {sum_in_quad(mass[0]), sum_in_quad(mass[1])}};
  }

  __device__ __forceinline__ RowTotal own_total(float scale_log2) const {
    const RowTotal total = total_of_own_row(peak, mass);
    return {__fmul_rn(total.peak, scale_log2), total.mass};
  }

  // Begins other rows. The sums are left for the caller to read and clear.
  __device__ __forceinline__ void restart() {
    peak[0] = peak[1] = kFirstPeak;
    mass[0] = mass[1] = 0.f;
  }

  // The same, with a peak for try_weigh: the greatest of the first eight scores, or of all if those may be
  // hidden.
  template <int kKeys>
  __device__ __forceinline__ void restart_from(Fragment<kKeys>& scores, bool hides_first) {
    float highest[2] = {fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])};
    if (hides_first) find_highest(scores, highest);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak[half] = exponent_base(greatest_in_quad(highest[half]));
      mass[half] = 0.f;
    }
  }

  // Gives a peak to the rows that have seen no key since restart_from.
  template <int kKeys>
  __device__ __forceinline__ void start_late_rows(Fragment<kKeys>& scores) {
    float highest[2];
    find_highest(scores, highest);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = exponent_base(greatest_in_quad(highest[half]));
      if (sum_in_quad(mass[half]) == 0.f) peak[half] = top;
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
    packed[at / 4][at % 4] =
        Variant::kHasSoftmax ? pack_pair_in_range<T>(pair[0], pair[1]) : pack_pair<T>(pair[0], pair[1]);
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
};

}  // namespace kernrt::attention
