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

// Gives padding its zeros and refused requests their NaN. All CTAs of one launch call this, numbered from 0.
template <class T>
__device__ void fill_unscheduled_rows(const RunParams& params, const Header& header, int cta, int ctas) {
  auto fill_token = [&](int token, float value, float lse) {
    const int dim = params.shape.head_dim;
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
