#include "kernels/common/async_copy.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/row_tiling.cuh"
#include "kernels/moe/combine.h"

namespace kernrt::moe {
namespace {

constexpr int kRowsInFlight = 8;

// A thread sums one pack. A warp stays within one token, and its lanes share the reading of the choices.
template <class T, int kSize>
__global__ void __launch_bounds__(kRowCtaThreads) combine_rows(const __grid_constant__ CombineParams params) {
  const uint32_t token = this_row();
  const int64_t column = this_item() * kSize;
  const bool has_token = token < static_cast<uint32_t>(params.tokens), inside = column < params.width;
  const ChoiceWeights& weights = params.weights;
  // In a layer, the experts' weights have passed through L2 since these were written.
  if (has_token && column == 0 && params.top_k > 0) {
    prefetch(static_cast<const int32_t*>(params.positions.data) +
             params.position_offset(token, 0) * (params.positions.wide ? 2 : 1));
    if (weights.data)
      prefetch(static_cast<const char*>(weights.data) +
               params.weight_offset(token, 0) * size_of(weights.dtype));
  }
  wait_for_predecessor();
  if (!has_token) return;

  float sums[kSize] = {};
#pragma unroll 1
  for (int32_t first = 0; first < params.top_k; first += kRowsInFlight) {
    const int32_t choice = first + lane_id() % kRowsInFlight;
    const int32_t own_row =
        choice < params.top_k
            ? params.checked_row(params.positions.at_offset(params.position_offset(token, choice)))
            : kSkipped;
    Pack<T, kSize> packs[kRowsInFlight] = {};
#pragma unroll
    for (int at = 0; at < kRowsInFlight; ++at) {
      const int32_t row = __shfl_sync(kAllLanes, own_row, at);
      if (row >= 0 && inside)
        packs[at] =
            Pack<T, kSize>::load(static_cast<const T*>(params.sorted) + column + row * params.sorted_stride);
    }
    float own_weight = own_row == kSkipped ? 0.f : own_row == kBadExpert ? NAN : 1.f;
    if (own_row >= 0 && weights.data)
      own_weight = load_float(weights.data, params.weight_offset(token, choice), weights.dtype);
#pragma unroll
    for (int at = 0; at < kRowsInFlight; ++at) {
      const float weight = __shfl_sync(kAllLanes, own_weight, at);
#pragma unroll
      for (int element = 0; element < kSize; ++element)
        sums[element] = fmaf(weight, packs[at][element], sums[element]);
    }
  }
  if (inside) {
    Pack<T, kSize>::of([&](int element) {
      return sums[element];
    }).store(static_cast<T*>(params.out) + token * params.out_stride + column);
  }
}

}  // namespace

void run_cuda(const CombineParams& params, const Stream& stream) {
  dispatch_pack(params.dtype, params.aligned, [&]<class T, int kSize>() {
    const RowTiling tiling =
        spread_items(params.tokens, round_up(params.width / kSize, kWarpSize), stream.gpu);
    launch<combine_rows<T, kSize>>(launch_shape(tiling), stream, params);
  });
}

}  // namespace kernrt::moe
