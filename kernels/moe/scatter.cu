// Copies each token to the sorted rows of its choices.
#include "kernels/moe/launches.h"
#include "kernels/moe/sort.cuh"
#include "kernels/moe/sorted_pack.cuh"

namespace kernrt::moe {
namespace {

template <class T, bool kQuantises>
struct Scatter {
  const T* x;
  int64_t x_stride;
  bool aligned;
  int32_t tokens, top_k;
  SortedRows rows;

  Scatter(const LayerParams& params, const Steps& steps)
      : x(static_cast<const T*>(params.x)),
        x_stride(params.x_stride),
        aligned(starts_in_packs(x, x_stride * sizeof(T))),
        tokens(params.choices.tokens),
        top_k(params.choices.top_k),
        rows(steps.inputs) {}

  __device__ __forceinline__ Pack<T> load(uint32_t token, int32_t column) const {
    if (column >= rows.width) return {};
    return Pack<T>::load_up_to(x + token * x_stride + column, rows.width - column, aligned);
  }

  // A whole warp calls it, with the positions of one token.
  __device__ __forceinline__ void store(const Pack<T>& pack, int32_t column, const int32_t* positions) const {
    const SortedPack<T, kQuantises> sorted(rows, pack);
#pragma unroll 1
    for (int32_t first = 0; first < top_k; first += kWarpSize) {
      const int32_t count = lesser(top_k - first, kWarpSize);
      const int32_t own_row = lane_id() < count ? positions[first + lane_id()] : kSkipped;
#pragma unroll 4
      for (int at = 0; at < count; ++at) {
        if (const int32_t row = __shfl_sync(kAllLanes, own_row, at); row >= 0)
          sorted.store(rows, row, column);
      }
    }
  }
};

template <class T, bool kQuantises>
__global__ void __launch_bounds__(kRowCtaThreads)
    scatter_tokens(const __grid_constant__ Scatter<T, kQuantises> scatter, const int32_t* positions) {
  const uint32_t token = this_row();
  const auto column = static_cast<int32_t>(this_item() * kFullPack<T>);
  wait_for_predecessor();
  if (token >= static_cast<uint32_t>(scatter.tokens)) return;
  scatter.store(scatter.load(token, column), column, positions + int64_t{token} * scatter.top_k);
}

// A CTA for each token, whose choices are one round of the sort.
template <class T, bool kQuantises>
__global__ void __launch_bounds__(kSortThreads, 3)
    sort_and_scatter_tokens(const __grid_constant__ Scatter<T, kQuantises> scatter,
                            const __grid_constant__ SortParams sort) {
  constexpr int32_t kStep = kSortThreads * kFullPack<T>;
  __shared__ RunSorter::Storage storage;
  __shared__ int32_t positions[kSortRound];
  const int32_t token = blockIdx.x, first = token * scatter.top_k;
  int32_t column = threadIdx.x * kFullPack<T>;
  RunSorter sorter(sort, storage, first, first + scatter.top_k);
  wait_for_predecessor();
  Pack<T> pack = scatter.load(token, column);
  sorter.recount();
  const int32_t expert = sorter.own_expert(first);
  sorter.lay_out();
  positions[threadIdx.x] = sorter.place(first, expert);
  __syncthreads();
#pragma unroll 1
  for (; column - lane_id() * kFullPack<T> < scatter.rows.width; column += kStep) {
    const Pack<T> next = scatter.load(token, column + kStep);
    scatter.store(pack, column, positions);
    pack = next;
  }
}

}  // namespace

void scatter(const LayerParams& params, const Steps& steps, const Stream& stream) {
  dispatch_sorted(params.dtype, steps.inputs, [&]<class T, bool kQuantises>() {
    launch<scatter_tokens<T, kQuantises>>(
        launch_shape(spread_packs<T>(params.choices.tokens, params.hidden, stream.gpu)), stream,
        Scatter<T, kQuantises>(params, steps), static_cast<const int32_t*>(steps.sort().positions));
  });
}

void sort_and_scatter(const LayerParams& params, const Steps& steps, const Stream& stream) {
  dispatch_sorted(params.dtype, steps.inputs, [&]<class T, bool kQuantises>() {
    launch<sort_and_scatter_tokens<T, kQuantises>>(
        {.grid = dim3(params.choices.tokens), .block = kSortThreads}, stream,
        Scatter<T, kQuantises>(params, steps), steps.sort());
  });
}

}  // namespace kernrt::moe
