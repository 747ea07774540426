// Writing attention's results, and the rows that no work item writes.
#pragma once

#include "kernels/attention/lookup.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/common/convert.cuh"

namespace kernrt::attention {

__device__ __forceinline__ void store_lse(const RunParams& params, RunParams::QueryPlace place,
                                          float lse_log2) {
  if (params.lse.data) *params.lse.at<float>(place.token, place.head) = lse_log2 * kLn2;
}

// Four columns of the output. The thread with the first ones also writes the log-sum-exp.
template <class T>
__device__ __forceinline__ void store_columns(const RunParams& params, RunParams::QueryPlace place,
                                              int column, float4 values, float lse_log2) {
  if (place.token >= params.tokens || column >= params.shape.head_dim_v) return;
  *reinterpret_cast<uint2*>(params.out.at<T>(place.token, place.head) + column) = {
      pack_pair<T>(values.x, values.y), pack_pair<T>(values.z, values.w)};
  if (column == 0) store_lse(params, place, lse_log2);
}

// For params.adjusts_rows, once a row has seen all its keys.
__device__ __forceinline__ void adjust_row(const RunParams& params, int head, RowEnd& end) {
  const Scoring& scoring = params.scoring;
  end.factor *= scoring.v_scale[params.group.quotient(head)];
  if (scoring.sinks != nullptr)
    end.add_sink(load_float(scoring.sinks, head * scoring.sink_stride, scoring.sink_dtype));
}

__device__ __forceinline__ float4 scaled(float4 values, float factor) {
  return {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
}

template <class T>
__device__ __forceinline__ void finish_columns(const RunParams& params, RunParams::QueryPlace place,
                                               int column, const ColumnState& state) {
  RowEnd end = row_end(state.peak, state.mass);
  if (params.adjusts_rows) adjust_row(params, place.head, end);
  const float4 values = scaled(state.sums, end.factor);
  auto varied = [&](float value, int at) { return varied_output(params, value, place, column + at); };
  store_columns<T>(params, place, column,
                   {varied(values.x, 0), varied(values.y, 1), varied(values.z, 2), varied(values.w, 3)},
                   end.lse_log2);
}

// Stores the log-sum-exp of a row of a long item, and returns the factor for its sums, which need not be
// finished. Even lanes take the first of their two rows, and odd ones the second.
__device__ __forceinline__ float end_long_row(const RunParams& params, const WorkItem& item, int first_row,
                                              const RowTotal& total) {
  RowEnd end = row_end(total.peak, is_broken(item) ? NAN : total.mass);
  if ((item.slot < 0) & !params.adjusts_rows & (params.lse.data == nullptr)) return end.factor;
  const int lane = lane_id_afresh(), row = first_row + lane / 4 + lane % 2 * 8;
  const auto place = params.query_of(item.request.q_begin, item.head, item.row_begin + row);
  const bool stores = lane % 4 < 2 && params.holds(item.request, place);
  if (item.slot < 0) {
    if (params.adjusts_rows) adjust_row(params, place.head, end);
    if (stores) store_lse(params, place, end.lse_log2);
  } else if (stores) {
    const Partials& partials = params.scratch.long_partials;
    partials.lse[partials.index(item.slot, 0, row)] = end.lse_log2;
  }
  return end.factor;
}

// Where the sums of this lane's two rows of a long item go.
class RowTargets {
 public:
  __device__ RowTargets(const RunParams& params, const WorkItem& item, int first_row)
      : params_(params), item_(item), row_(first_row + lane_id_afresh() / 4) {}

  __device__ bool has(int half) const { return params_.holds(item_.request, place(half)); }

  template <class T>
  __device__ T* output(int half) const {
    return params_.out.at<T>(place(half).token, place(half).head);
  }

  // This lane's two columns in a group of 8, as the output holds them.
  template <class T>
  __device__ uint32_t output_pair(int half, int group, float2 values) const {
    const int column = 8 * group + lane_column();
    return pack_pair<T>(varied_output(params_, values.x, place(half), column),
                        varied_output(params_, values.y, place(half), column + 1));
  }

  __device__ float* partial(int half, int width) const {
    const Partials& partials = params_.scratch.long_partials;
    return partials.values + partials.index(item_.slot, 0, row_ + 8 * half) * width;
  }

 private:
  __device__ RunParams::QueryPlace place(int half) const {
    return params_.query_of(item_.request.q_begin, item_.head, item_.row_begin + row_ + 8 * half);
  }

  const RunParams& params_;
  const WorkItem item_;
  const int row_;
};

// To global memory. Unlike an `if`, it never becomes a branch that would part the shuffles around it.
__device__ __forceinline__ void store_if(bool wanted, uint4* target, uint4 words) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}" ::"r"(
                   uint32_t{wanted}),
               "l"(target), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

__device__ __forceinline__ void store_if(bool wanted, uint2* target, uint2 words) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3};}" ::"r"(uint32_t{wanted}),
      "l"(target), "r"(words.x), "r"(words.y));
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
                                                const Fragment<Head::kDimV>& sums, float2 factors) {
  using T = Head::Element;
  const RowTargets targets(params, item, first_row);
  const int lane = lane_id_afresh() % 4;
  auto pair = [&](int half, int group) {
    const float factor = half ? factors.y : factors.x;
    return float2{sums.values[group][2 * half] * factor, sums.values[group][2 * half + 1] * factor};
  };
  if (item.slot == kNone) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto* target = reinterpret_cast<uint4*>(targets.output<T>(half)) + lane;
      const int groups = targets.has(half) ? params.shape.head_dim_v / 8 - lane : 0;
#pragma unroll
      for (int group = 0; group < Head::kDimV / 8; group += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i] = targets.output_pair<T>(half, group + i, pair(half, group + i));
        transpose_in_quad(words);  // so that each lane stores 16 bytes
        store_if(group < groups, target + group, {words[0], words[1], words[2], words[3]});
      }
    }
    return;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!targets.has(half)) continue;
    auto* target = reinterpret_cast<float2*>(targets.partial(half, tile_dim_v(Head::kDim))) + lane;
#pragma unroll
    for (int group = 0; group < Head::kDimV / 8; ++group) target[4 * group] = pair(half, group);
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
  // A refused group adds nothing to its members, who then read the prefix themselves.
  const bool has_groups = params.views != nullptr && !params.shape.sparse;
  for (int index = cta; index < header.batch; index += ctas) {
    const Request request = params.schedule.requests[index];
    for (int token = 0; request.kv_len == kNone && token < request.q_len; ++token)
      fill_token(request.q_begin + token, has_groups ? 0.f : NAN, has_groups ? -INFINITY : NAN);
  }
}

}  // namespace kernrt::attention
