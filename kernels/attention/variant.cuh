// A user's variant in the mainloops: on 16 rows of scores, and on the keys of an item.
#pragma once

#include "kernels/attention/scores.cuh"

namespace kernrt::attention {

// Left alone, ptxas starts a formula's first step on all scores before any later one, and the special
// function unit idles meanwhile. So each run of scores waits for the run before.
inline constexpr bool kPacesScores = kVariantScales && !std::is_same_v<Variant::Score, float>;
inline constexpr int kPacedRun = 16;

// `value`, but not before `earlier` is known. The compiler cannot tell that `zero` is 0.
__device__ __forceinline__ float not_before(float value, float earlier, uint32_t zero) {
  return __uint_as_float(__float_as_uint(value) | (__float_as_uint(earlier) & zero));
}

// It comes after adjust_scores, and before the mask.
template <int kKeys>
__device__ __forceinline__ void vary_scores(const RunParams& params, const WorkItem& item, int first_row,
                                            int first_key, Fragment<kKeys>& scores) {
  if constexpr (Variant::kChangesScores) {
    Query queries[2];
    Heads heads[2];
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = item.row_begin + first_row + lane_id_afresh() / 4 + 8 * half;
      const auto [token, head] = params.query_of(0, item.head, row);
      queries[half] = query_at(item.request, token, params.view_of(item.request, token));
      heads[half] = {head, item.head};
      factors[half] = kVariantScales ? params.scoring.factor(head, item.head) : 1.f;
    }
    auto vary = [&](int origin, uint32_t run) {
#pragma unroll
      for (int at = 0; at < kKeys / 2; ++at) {
        const int half = half_of(at), key = origin + at / 4 * 8 + at % 2;
        if (kPacesScores && at >= kPacedRun && at % kPacedRun == 2 * half)
          factors[half] = not_before(factors[half], scores[at - kPacedRun], first_key >> 31);
        const float varied = varied_score(params, scores[at], queries[half], heads[half], key, factors[half]);
        scores[at] = run & 1u << (at / 4 * 2 + at % 2) ? varied : scores[at];
      }
    };
    if constexpr (Variant::kReadsKey) {
      for_runs_of_keys<kKeys>(params, item, first_key, vary);
    } else {
      vary(0, ~0u);
    }
  }
}

// Leaves out the steps at either end of an item that none of its tokens sees. The planner cannot, since it
// knows no variant. One step stays. A whole warp calls it.
__device__ __forceinline__ void narrow_to_seen_keys(const RunParams& params, WorkItem& item, int rows,
                                                    int step) {
  if constexpr (Variant::kLimitsKeys) {
    if (item.key_begin >= item.key_end) return;
    const int last_token = lesser(params.group.quotient(item.row_begin + rows - 1), item.request.q_len - 1);
    KeyRange seen{kMaxKvLen, 0};
#pragma unroll 1
    for (int token = params.group.quotient(item.row_begin) + lane_id_afresh(); token <= last_token;
         token += kWarpSize) {
      const KeyRange keys = limited_view(params, item.request, token).keys;
      if (keys.begin < keys.end) seen = {lesser(seen.begin, keys.begin), greater(seen.end, keys.end)};
    }
    const int first = clamped(__reduce_min_sync(kAllLanes, seen.begin), item.key_begin, item.key_end - 1);
    item.key_begin = first - (first - item.key_begin) % step;
    item.key_end = clamped(__reduce_max_sync(kAllLanes, seen.end), item.key_begin + 1, item.key_end);
  }
}

}  // namespace kernrt::attention
