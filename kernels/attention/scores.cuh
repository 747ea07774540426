// What every mainloop does to 16 rows of scores before the softmax: scales, soft cap, ALiBi and masks.
//
// These keep nothing from block to block. They work it out from the item, and spare the mainloops registers.
#pragma once

#include "kernels/attention/lookup.cuh"
#include "kernels/attention/softmax.cuh"

namespace kernrt::attention {

template <bool kGeneral>
__device__ __forceinline__ TokenView view_of_row(const RunParams& params, const WorkItem& item, int row) {
  return limited_view<kGeneral>(params, item.request, params.group.quotient(item.row_begin + row));
}

// The keys that need no mask in one row.
template <bool kGeneral>
__device__ __forceinline__ KeyRange unmasked_keys(const RunParams& params, const WorkItem& item, int row) {
  const TokenView view = view_of_row<kGeneral>(params, item, row);
  KeyRange keys = params.keys_within(item, view);
  if (kGeneral && params.mask)
    keys.end = lesser(keys.end, params.shape.sparse ? 0 : view.kv_len - params.mask.width);
  return keys;
}

// What the ranges of a warp's lanes have in common. Lanes that do not `count` are left out.
__device__ __forceinline__ KeyRange common_keys(KeyRange keys, bool counts = true) {
  return {__reduce_max_sync(kAllLanes, counts ? keys.begin : 0),
          __reduce_min_sync(kAllLanes, counts ? keys.end : INT32_MAX)};
}

// The keys that all of kRows rows see, so that a block within them needs no mask. A whole warp calls it.
template <bool kGeneral, int kRows>
__device__ __forceinline__ KeyRange keys_seen_by_all(const RunParams& params, const WorkItem& item,
                                                     int first_row) {
  return common_keys(unmasked_keys<kGeneral>(params, item, first_row + lane_id_afresh() % kRows));
}

// None of them sees a key from here on.
template <bool kGeneral, int kRows>
__device__ __forceinline__ int end_of_seen_keys(const RunParams& params, const WorkItem& item,
                                                int first_row) {
  const TokenView view = view_of_row<kGeneral>(params, item, first_row + lane_id_afresh() % kRows);
  return __reduce_max_sync(kAllLanes, params.keys_within(item, view).end);
}

__device__ __forceinline__ bool needs_mask(KeyRange seen_by_all, int first_key, int keys) {
  return first_key < seen_by_all.begin || first_key + keys > seen_by_all.end;
}

// How many of this lane's scores in a row lie before a column.
__device__ __forceinline__ int scores_before(int column) {
  const int own = column - lane_column();
  return (own >> 3) * 2 + lesser(own & 7, 2);
}

__device__ __forceinline__ uint32_t bits_from(int bit) { return __funnelshift_lc(0, ~0u, greater(bit, 0)); }

// Bit i tells whether the caller's mask hides key `first_key + i` from a token, for i below `count`.
__device__ __forceinline__ uint32_t keys_hidden_by_mask(const RunParams& params, const TokenView& view,
                                                        int token, int first_key, int count) {
  const Mask& mask = params.mask;
  const int origin = view.kv_len - mask.width;
  if (!params.shape.sparse) return mask.hidden_bits(token, first_key - origin, count);
  uint32_t hidden = 0;
#pragma unroll 1
  for (int at = 0; at < count; ++at)
    hidden |= uint32_t{mask.hides(token, params.position_of(first_key + at, view.first_block) - origin)}
              << at;
  return hidden;
}

// The same for this lane's scores in a row. Each of the row's four lanes reads 32 keys for all of them.
template <int kKeys>
__device__ __forceinline__ uint32_t scores_hidden_by_mask(const RunParams& params, const WorkItem& item,
                                                          int row, int first_key) {
  static_assert(kKeys <= 4 * 32);
  const TokenView view = view_of_row<true>(params, item, row);
  const auto place = params.query_of(item.request.q_begin, 0, item.row_begin + row);
  const int lane = lane_id_afresh() % 4, end = lesser(params.keys_within(item, view).end, first_key + kKeys);
  const int count = params.holds(item.request, place) ? clamped(end - first_key - 32 * lane, 0, 32) : 0;
  const uint32_t keys = keys_hidden_by_mask(params, view, place.token, first_key + 32 * lane, count);
  uint32_t hidden = 0;
#pragma unroll
  for (int word = 0; word < ceil_div(kKeys, 32); ++word) {
    const uint32_t pairs = __shfl_sync(kAllLanes, keys, word, 4) >> 2 * lane & 0x03030303;
    hidden |= pairs * 0x01041040 >> 24 << 8 * word;  // which gathers the four pairs in the top byte
  }
  return hidden;
}

// `hidden_from(half, first)` gives a bit for each of this lane's scores in a row from `first` on. One
// instruction turns several such bits into predicates.
template <int kKeys, class HiddenFrom>
__device__ __forceinline__ void hide_scores(Fragment<kKeys>& scores, HiddenFrom hidden_from) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int first = 0; first < kKeys / 4; first += 32) {
      const uint32_t hidden = hidden_from(half, first);
#pragma unroll
      for (int at = first; at < lesser(first + 32, kKeys / 4); ++at) {
        if (hidden & 1u << (at - first)) scores.values[at / 2][2 * half + at % 2] = kHidden;
      }
    }
  }
}

// `unmasked` is what keys_seen_by_all gave. A block seldom has both edges, so each has its own pass.
template <bool kGeneral, bool kMayHaveMask = kGeneral, int kKeys>
__device__ __forceinline__ void mask_scores(const RunParams& params, const WorkItem& item, int first_row,
                                            KeyRange unmasked, int first_key, Fragment<kKeys>& scores) {
  if (!needs_mask(unmasked, first_key, kKeys)) return;
  const int row = first_row + lane_id_afresh() / 4;
  auto keys_of = [&](int half) {
    return params.keys_within(item, view_of_row<kGeneral>(params, item, row + 8 * half));
  };
  if (first_key + kKeys > unmasked.end) {
    uint32_t masked[2] = {};
    if constexpr (kMayHaveMask) {
#pragma unroll 1
      for (int half = 0; half < (params.mask ? 2 : 0); ++half) {
        masked[0] = masked[1];
        masked[1] = scores_hidden_by_mask<kKeys>(params, item, row + 8 * half, first_key);
      }
    }
    // keys_of(half).end, in the fewest steps: every causal tile waits for this.
    auto end_of = [&](int half) {
      if (Variant::kLimitsKeys || (kGeneral && params.views != nullptr)) return keys_of(half).end;
      const int later_tokens =
          item.request.q_len - 1 - params.group.quotient(item.row_begin + row + 8 * half);
      return lesser(item.key_end, item.request.kv_len - later_tokens * params.shape.causal);
    };
    const int ends[2] = {scores_before(end_of(0) - first_key), scores_before(end_of(1) - first_key)};
    hide_scores(scores, [&](int half, int first) { return bits_from(ends[half] - first) | masked[half]; });
  }
  if (first_key < unmasked.begin) {
    const int begins[2] = {scores_before(keys_of(0).begin - first_key),
                           scores_before(keys_of(1).begin - first_key)};
    hide_scores(scores, [&](int half, int first) { return ~bits_from(begins[half] - first); });
  }
}

// Calls `body(origin, run)` for each run of neighbouring keys, which is all of them unless the pattern is
// sparse. `run` has a bit for each of this lane's scores in a row. `origin` is the position that the first of
// those would have in this run.
template <int kKeys, class Body>
__device__ __forceinline__ void for_runs_of_keys(const RunParams& params, const WorkItem& item, int first_key,
                                                 Body body) {
  static_assert(kKeys / 4 <= 32);
#pragma unroll 1
  for (int begin = 0, end; begin < kKeys; begin = end) {
    const int key = first_key + begin;
    end = params.shape.sparse ? begin + params.block_keys.value() - params.block_keys.remainder(key) : kKeys;
    const uint32_t run = bits_from(scores_before(begin)) & ~bits_from(scores_before(end));
    body(position_in(params, item, key) - begin + lane_column(), run);
  }
}

template <int kKeys>
__device__ __forceinline__ void add_alibi(const RunParams& params, const WorkItem& item, int first_row,
                                          int first_key, Fragment<kKeys>& scores) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + lane_id_afresh() / 4 + 8 * half;
    const float slope = params.scoring.slope(params.query_of(0, item.head, item.row_begin + row).head);
    const int position = view_of_row<true>(params, item, row).position;
    for_runs_of_keys<kKeys>(params, item, first_key, [&](int origin, uint32_t run) {
      // In integers first, since fp32 does not hold every position.
      const auto distance = static_cast<float>(origin - position);
#pragma unroll
      for (int at = 0; at < kKeys / 4; ++at) {
        float& score = scores.values[at / 2][2 * half + at % 2];
        if (run & 1u << at) score = fmaf(slope, distance + (at / 2 * 8 + at % 2), score);
      }
    });
  }
}

// For params.adjusts_scores. It comes before the mask.
template <int kKeys>
__device__ __forceinline__ void adjust_scores(const RunParams& params, const WorkItem& item, int first_row,
                                              int first_key, Fragment<kKeys>& scores) {
  if constexpr (kVariantScales) return;
  const Scoring& scoring = params.scoring;
  const float cap = kMayBend ? scoring.soft_cap : 0.f;
  // A tanh from an exponential is within 2^-22, which beyond this cap is worse than the unit's own 11 bits.
  constexpr float kMaxExponentialCap = 1024;
  const float common =
      cap == 0.f ? 1.f : (cap <= kMaxExponentialCap ? 2 * kLog2E : 1.f) * approximate_reciprocal(cap);
  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = item.row_begin + first_row + lane_id_afresh() / 4 + 8 * half;
    factors[half] = scoring.factor(params.query_of(0, item.head, row).head, item.head) * common;
  }
#pragma unroll
  for (int at = 0; at < kKeys / 2; ++at) scores[at] = __fmul_rn(scores[at], factors[half_of(at)]);
  if (cap > kMaxExponentialCap) {
#pragma unroll
    for (int at = 0; at < kKeys / 2; ++at) scores[at] = __fmul_rn(cap, approximate_tanh(scores[at]));
  } else if (cap > 0.f) {
#pragma unroll
    for (int at = 0; at < kKeys / 2; ++at)
      scores[at] = fmaf(approximate_reciprocal(approximate_exp2(scores[at]) + 1.f), -2 * cap, cap);
  }
  if (kMayBend && scoring.alibi) add_alibi(params, item, first_row, first_key, scores);
}

}  // namespace kernrt::attention
