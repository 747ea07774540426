// How an item's rows end: in the output, as a partial result, or as the state of a segment (see
// attention/segments.h). Several warps hold a row's columns, so one thread ends its softmax and tells them.
#pragma once

#include "kernels/attention/fold.cuh"
#include "kernels/mla/kernels.cuh"

namespace kernrt::mla {

using attention::Fragment;
using attention::kNone;
using attention::RowTotal;
using attention::WorkItem;

struct RowEnding {
  attention::Fold fold;  // only for segments
  float factor;
};

// Those that the item has and that exist in q.
__device__ __forceinline__ int32_t rows_of(const Launch& launch, const WorkItem& item) {
  const int32_t tokens = lesser(item.request.q_len, launch.tokens - item.request.q_begin);
  return lesser(attention::kLongRows, tokens * launch.group.value() - item.row_begin);
}

__device__ __forceinline__ bool is_segment(const Launch& launch, const WorkItem& item) {
  return launch.shape.invariant && item.slot != kNone;
}

__device__ __forceinline__ bool follows_state(const WorkItem& item) {
  return item.slot == attention::kExtendsFold || item.slot == attention::kClosesFold;
}

__device__ __forceinline__ int32_t state_of(const Launch& launch, const WorkItem& item, int32_t worker) {
  return item.slot >= 0 ? item.slot : worker * launch.scratch.states.rows.tile;
}

// One thread calls it for each row of the tile, the same one for each of its segments. The peak is in base 2.
__device__ __forceinline__ RowEnding end_row(const Launch& launch, const WorkItem& item, int32_t worker,
                                             int32_t row, RowTotal total) {
  RowEnding ending{};
  if (row >= rows_of(launch, item)) return ending;
  if (attention::is_broken(item)) total.mass = NAN;
  if (is_segment(launch, item)) {
    RowTotal& stored = launch.scratch.states.totals[state_of(launch, item, worker) + row];
    ending.fold = attention::fold_totals(follows_state(item) ? stored : RowTotal{-INFINITY, 0.f}, total);
    if (item.slot != attention::kClosesFold) {
      stored = total;
      return ending;
    }
  }
  attention::RowEnd end = attention::row_end(total.peak, total.mass);
  if (item.slot >= 0) {
    launch.list.partials.lse[launch.list.partials.index(item.slot, 0, row)] = end.lse_log2;
  } else {
    end.factor *= launch.scoring.v_scale[0];
    attention::store_lse(launch, launch.query_of(item.request.q_begin, 0, item.row_begin + row),
                         end.lse_log2);
  }
  ending.factor = end.factor;
  return ending;
}

// Folds the earlier state into a warp's sums, and stores the new state or, if the fold closes, the output.
template <class T, int kColumns>
__device__ __forceinline__ void store_segment(const Launch& launch, const WorkItem& item, int32_t worker,
                                              int32_t first_row, int32_t first_column,
                                              const RowEnding* endings, const Fragment<kColumns>& sums) {
  constexpr int kGroups = kColumns / 8;
  const int lane = lane_id_afresh(), row = first_row + lane / 4, column = first_column + lane % 4 * 2;
  const int32_t rows = rows_of(launch, item) - row;
  const bool follows = follows_state(item), closes = item.slot == attention::kClosesFold;
  auto* state = reinterpret_cast<float2*>(launch.scratch.states.sums +
                                          (state_of(launch, item, worker) + row) * kLatentDim + column);
  auto pair_at = [&](int at) -> float2& { return state[at / kGroups * 4 * kLatentDim + at % kGroups * 4]; };
  // There are few registers for loads, until the sums that are stored give up theirs.
  auto loaded_by = [](int at) { return at < 0 ? 0 : lesser(2 * kGroups, 2 * at + 3); };
  float2 earlier[2 * kGroups];
  RowEnding ending;
  uint32_t* output;
#pragma unroll
  for (int at = 0; at < 2 * kGroups; ++at) {
#pragma unroll
    for (int next = loaded_by(at - 1); next < loaded_by(at); ++next)
      earlier[next] = follows && next / kGroups * 8 < rows ? pair_at(next) : float2{};
    const int half = at / kGroups, group = at % kGroups;
    if (group == 0) {
      const auto place = launch.query_of(item.request.q_begin, 0, item.row_begin + row + 8 * half);
      output = reinterpret_cast<uint32_t*>(launch.out.at<T>(place.token, place.head) + column);
      ending = endings[lane / 4 + 8 * half];
    }
    const float2 pair{ending.fold(earlier[at].x, sums.values[group][2 * half]),
                      ending.fold(earlier[at].y, sums.values[group][2 * half + 1])};
    const uint32_t packed = pack_pair<T>(pair.x * ending.factor, pair.y * ending.factor);
    if (8 * half < rows && !closes) pair_at(at) = pair;
    if (8 * half < rows && closes) output[4 * group] = packed;
  }
}

// Where a row of the tile goes, unless the item is a segment.
template <class T>
__device__ __forceinline__ T* target_row(const Launch& launch, const WorkItem& item, int32_t row) {
  const auto place = launch.query_of(item.request.q_begin, 0, item.row_begin + row);
  const attention::Partials& partials = launch.list.partials;
  return item.slot >= 0
             ? reinterpret_cast<T*>(partials.values) + (item.slot * partials.rows + row) * kLatentDim
             : launch.out.at<T>(place.token, place.head);
}

// A warp stores some columns, a multiple of 32, of the 16 rows of the tile whose endings begin at `endings`.
// It may change the sums.
template <class T, int kColumns>
__device__ __forceinline__ void store_rows(const Launch& launch, const WorkItem& item, int32_t worker,
                                           int32_t first_row, int32_t first_column, const RowEnding* endings,
                                           const Fragment<kColumns>& sums) {
  if (first_row >= rows_of(launch, item)) return;
  if (is_segment(launch, item))
    return store_segment<T>(launch, item, worker, first_row, first_column, endings, sums);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int lane = lane_id_afresh(), row = first_row + lane / 4 + 8 * half;
    const bool exists = row < rows_of(launch, item);
    uint4* target = reinterpret_cast<uint4*>(target_row<T>(launch, item, row) + first_column) + lane % 4;
    const float factor = endings[lane / 4 + 8 * half].factor;
#pragma unroll
    for (int group = 0; group < kColumns / 8; group += 4) {
      uint32_t words[4];
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const float* own = &sums.values[group + at][2 * half];
        words[at] = pack_pair<T>(own[0] * factor, own[1] * factor);
      }
      attention::transpose_in_quad(words);  // so that each lane stores 16 bytes
      attention::store_if(exists, target + group, {words[0], words[1], words[2], words[3]});
    }
  }
}

}  // namespace kernrt::mla
