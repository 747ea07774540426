// Writing attention's results, and the rows that no work item writes.
#pragma once

#include <numbers>

#include "kernels/attention/params.h"
#include "kernels/attention/softmax.cuh"
#include "kernels/common/convert.cuh"

namespace kernrt::attention {

__device__ __forceinline__ void store_lse(const RunParams& params, RunParams::QueryPlace place,
                                          float lse_log2) {
  if (params.lse.data) *params.lse.at<float>(place.token, place.head) = lse_log2 * std::numbers::ln2_v<float>;
}

// Four columns of the output. The thread with the first ones also writes the log-sum-exp.
template <class T>
__device__ __forceinline__ void store_columns(const RunParams& params, RunParams::QueryPlace place,
                                              int column, float4 values, float lse_log2) {
  if (place.token >= params.tokens) return;
  *reinterpret_cast<uint2*>(params.out.at<T>(place.token, place.head) + column) = {
      pack_pair<T>(values.x, values.y), pack_pair<T>(values.z, values.w)};
  if (column == 0) store_lse(params, place, lse_log2);
}

// Transposes a 4x4 matrix whose rows are held by four neighbouring lanes.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_id() & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + distance], distance);
      words[low] = upper ? got : words[low];
      words[low + distance] = upper ? words[low + distance] : got;
    }
  }
}

// One warp writes 16 rows of a long item, to the output or as a partial result.
template <class Head>
__device__ __forceinline__ void write_long_rows(const RunParams& params, const WorkItem& item, int first_row,
                                                const Fragment<Head::kDimV>& sums, const RowTotals& totals) {
  using T = Head::Element;
  const int lane = lane_id_afresh(), slot = item.slot;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + lane / 4 + 8 * half;
    const auto place = params.query_of(item.request.q_begin, item.head, item.row_begin + row);
    const bool present = params.holds(item.request, place);
    const float factor = inverse_mass(totals.mass[half]),
                lse_log2 = totals.peak[half] + approximate_log2(totals.mass[half]);
    auto pair = [&](int group) {
      return float2{sums.values[group][2 * half] * factor, sums.values[group][2 * half + 1] * factor};
    };
    if (slot == kNone) {
      if (present && lane % 4 == 0) store_lse(params, place, lse_log2);
      auto* target = reinterpret_cast<uint4*>(params.out.at<T>(place.token, place.head)) + lane % 4;
#pragma unroll
      for (int group = 0; group < Head::kDimV / 8; group += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i] = pack_pair<T>(pair(group + i).x, pair(group + i).y);
        transpose_in_quad(words);  // so that each lane stores 16 bytes
        if (present) target[group] = {words[0], words[1], words[2], words[3]};
      }
    } else if (present) {
      const Partials& partials = params.scratch.long_partials;
      const int index = partials.index(slot, 0, row);
      if (lane % 4 == 0) partials.lse[index] = lse_log2;
      auto* target = reinterpret_cast<float2*>(partials.values + index * Head::kDimV) + lane % 4;
#pragma unroll
      for (int group = 0; group < Head::kDimV / 8; ++group) target[4 * group] = pair(group);
    }
  }
}

// Gives padding its zeros and refused requests their NaN. All CTAs of one launch call this, numbered from 0.
template <class T>
__device__ void fill_unscheduled_rows(const RunParams& params, const Header& header, int cta, int ctas) {
  auto fill_token = [&](int token, float value, float lse) {
    const int dim = params.shape.head_dim_v;
    for (int at = 4 * threadIdx.x; at < params.shape.qo_heads * dim; at += 4 * blockDim.x) {
      store_columns<T>(params, {token, at / dim}, at % dim, {value, value, value, value}, lse);
    }
  };
  const bool planned = header.fingerprint == params.schedule.fingerprint;
  for (int token = (planned ? header.tokens : 0) + cta; token < params.tokens; token += ctas) {
    fill_token(token, planned ? 0.f : NAN, planned ? -INFINITY : NAN);
  }
  if (!planned || header.refused == 0) return;
  for (int index = cta; index < header.batch; index += ctas) {
    const Request request = params.schedule.requests[index];
    for (int token = 0; request.kv_len == kNone && token < request.q_len; ++token)
      fill_token(request.q_begin + token, NAN, NAN);
  }
}

}  // namespace kernrt::attention
