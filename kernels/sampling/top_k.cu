// The k greatest of each row: a CTA lists them in any order, and each then finds its place by counting.
#include "kernels/sampling/selectors.cuh"

namespace kernrt::sampling {
namespace {

// A row with fewer candidates ends in zeros, which are under every rank.
__global__ void __launch_bounds__(kFilterThreads, 1) list_top(const __grid_constant__ TopKParams params) {
  __shared__ uint32_t listed;
  const uint32_t index = this_row();
  if (index >= params.input.shape.rows) return wait_for_predecessor();
  const BlockTops tops(params.input, index, index);
  Row row(params.input, index, index);
  wait_for_predecessor();
  tops.prefetch();
  row.add_up_summaries();
  Rank* ranks = params.ranks + int64_t{index} * params.k;
  if (threadIdx.x == 0) listed = 0;
  if (!row.distribution.is_empty()) {
    with_selector(row, tops, 0, [&](auto& selector, Rank floor) {
      selector.for_each(selector.shortest_prefix(floor, kByCount, params.k).last,
                        [&](Rank rank) { ranks[atomicAdd(&listed, 1u)] = rank; });
    });
  }
  __syncthreads();
  for (uint32_t at = listed + threadIdx.x; at < params.k; at += kFilterThreads) ranks[at] = 0;
}

template <class T>
__global__ void __launch_bounds__(kRowCtaThreads) place_top(const __grid_constant__ TopKParams params) {
  const uint32_t index = this_row();
  const int64_t item = this_item();
  wait_for_predecessor();
  if (index >= params.input.shape.rows || item >= params.k) return;
  const Rank* ranks = params.ranks + int64_t{index} * params.k;
  const Rank own = ranks[item];
  const int32_t token = own == 0 ? kNoToken : Ranking(params.input.shape.vocabulary).token_of(own);
  const T value = own == 0 ? minus_infinity<T>() : params.input.values.at<T>(index)[token];
  int32_t ahead = 0;
#pragma unroll 8
  for (int32_t at = 0; at < params.k; ++at) ahead += ranks[at] > own;
  const int64_t place = own == 0 ? item : ahead;
  params.values.at<T>(index)[place] = value;
  params.ids.at<int32_t>(index)[place] = token;
}

}  // namespace

void run_cuda(const TopKParams& params, const Stream& stream) {
  const Shape& shape = params.input.shape;
  if (params.k == 0) return;
  launch_summarise(params.input, stream);
  launch<list_top>(team_shape(shape.rows, 1), stream, params);
  dispatch_float(shape.dtype, [&]<class T>() {
    launch<place_top<T>>(launch_shape(spread_items(shape.rows, params.k, stream.gpu)), stream, params);
  });
}

}  // namespace kernrt::sampling
