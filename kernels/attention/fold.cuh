// Stores and folds the states of segments. See segments.h.
#pragma once

#include "kernels/attention/output.cuh"

namespace kernrt::attention {

// Of a row's earlier state and its later one. Every rounding is spelt out, so that all kernels agree. Where
// either state is empty, the other comes out exactly.
struct Fold {
  float earlier_weight, later_weight;

  __device__ __forceinline__ float operator()(float earlier, float later) const {
    return __fmaf_rn(earlier, earlier_weight, __fmul_rn(later, later_weight));
  }
};

// Leaves the total of both in `later`.
__device__ __forceinline__ Fold fold_totals(const RowTotal& earlier, RowTotal& later) {
  const float peak = fmaxf(earlier.peak, later.peak), base = exponent_base(peak);
  const Fold fold{approximate_exp2(__fsub_rn(earlier.peak, base)),
                  approximate_exp2(__fsub_rn(later.peak, base))};
  later = {peak, fold(earlier.mass, later.mass)};
  return fold;
}

// Four columns of a row, over `count` segments whose states lie `stride` rows apart.
__device__ __forceinline__ ColumnState fold_stored(const SegmentStates& states, int row, int stride,
                                                   int count, int column) {
  constexpr int kLoadsInFlight = 8;
  ColumnState state;
  for (int first = 0; first < count; first += kLoadsInFlight) {
    float4 sums[kLoadsInFlight];
    RowTotal totals[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int at = row + lesser(first + i, count - 1) * stride;
      sums[i] = *reinterpret_cast<const float4*>(states.sums + at * states.width + column);
      totals[i] = states.totals[at];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const Fold fold = fold_totals({state.peak, state.mass}, totals[i]);
      const ColumnState folded{{fold(state.sums.x, sums[i].x), fold(state.sums.y, sums[i].y),
                                fold(state.sums.z, sums[i].z), fold(state.sums.w, sums[i].w)},
                               totals[i].peak,
                               totals[i].mass};
      if (first + i < count) state = folded;
    }
  }
  return state;
}

template <class Head>
__device__ __forceinline__ bool is_segment(const RunParams& params, const WorkItem& item) {
  return Head::kGeneral && kMayBeInvariant && params.shape.invariant && uniform(item.slot) != kNone;
}

// One warp ends 16 rows of an item that is_segment. `total` is as total_of_own_row gives it.
template <class Head>
__device__ __forceinline__ void end_segment(const RunParams& params, const WorkItem& item, int first_row,
                                            RowTotal total, const Fragment<Head::kDimV>& sums) {
  using T = Head::Element;
  const SegmentStates& states = params.scratch.states;
  const int rows = uniform(tile_rows(item, params.group.value(), kLongRows)), slot = uniform(item.slot);
  if (first_row >= rows) return;
  const bool folds = slot == kExtendsFold || slot == kClosesFold, closes = slot == kClosesFold;
  const int lane = lane_id_afresh(), origin = slot >= 0 ? slot : blockIdx.x * states.rows.tile;
  auto row_of = [&](int half) { return first_row + lane / 4 + 8 * half; };
  auto pairs_of = [&](int half) {
    return reinterpret_cast<float2*>(states.sums + (origin + row_of(half)) * states.width) + lane % 4;
  };
  constexpr int kGroups = Head::kDimV / 8, kLoadsInFlight = lesser(2 * kGroups, kGroups > 16 ? 8 : 32);
  float2 earlier[kLoadsInFlight];
  auto load_from = [&](int first) {
#pragma unroll
    for (int at = first; at < first + kLoadsInFlight; ++at) {
      const int half = at / kGroups;
      earlier[at - first] = folds && row_of(half) < rows ? pairs_of(half)[4 * (at % kGroups)] : float2{};
    }
  };

  RowTotal& stored_total = states.totals[origin + row_of(lane % 2)];
  const bool owns_row = lane % 4 < 2 && row_of(lane % 2) < rows;
  const RowTotal earlier_total = folds && owns_row ? stored_total : RowTotal{-INFINITY, 0.f};
  load_from(0);
  if (is_broken(item)) total.mass = NAN;
  const Fold own_fold = fold_totals(earlier_total, total);
  if (!closes && owns_row) stored_total = total;
  const float own_factor = closes ? end_long_row(params, item, first_row, total) : 0.f;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto of_row = [&](float value) { return __shfl_sync(kAllLanes, value, half, 4); };
    const Fold fold{of_row(own_fold.earlier_weight), of_row(own_fold.later_weight)};
    const float factor = of_row(own_factor);
    const RowTargets targets(params, item, first_row);
    uint32_t* output = reinterpret_cast<uint32_t*>(targets.output<T>(half)) + lane % 4;
    const int columns = closes && targets.has(half) ? params.shape.head_dim_v : 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int at = half * kGroups + group;
      if (at > 0 && at % kLoadsInFlight == 0) load_from(at);
      const float2 pair{fold(earlier[at % kLoadsInFlight].x, sums.values[group][2 * half]),
                        fold(earlier[at % kLoadsInFlight].y, sums.values[group][2 * half + 1])};
      if (!closes && row_of(half) < rows) pairs_of(half)[4 * group] = pair;
      if (8 * group < columns)
        output[4 * group] = targets.output_pair<T>(half, group, {pair.x * factor, pair.y * factor});
    }
  }
}

}  // namespace kernrt::attention
