#include "kernels/moe/sort.cuh"

namespace kernrt::moe {
namespace {

// Each CTA writes all of its chunk's counts, so the scratch may be dirty.
__global__ void __launch_bounds__(kSortThreads)
    count_chunks(const __grid_constant__ SortParams params, int32_t chunk_size) {
  __shared__ int32_t counts[kMaxExperts];
  counts[threadIdx.x] = 0;
  __syncthreads();
  wait_for_predecessor();
  const int32_t first = blockIdx.x * chunk_size, experts = params.choices.local_experts;
  for_each_choice(params, first, lesser(first + chunk_size, params.count()),
                  [&](int32_t, int32_t expert) { atomicAdd(counts + expert, 1); });
  __syncthreads();
  if (static_cast<int32_t>(threadIdx.x) < experts)
    params.chunk_counts[blockIdx.x * experts + threadIdx.x] = counts[threadIdx.x];
}

// Marks the rows and blocks that no choice takes. The CTAs share the work.
__device__ __forceinline__ void mark_unused(const SortParams& params, int32_t padding, int32_t used) {
  const int32_t thread = blockIdx.x * kSortThreads + threadIdx.x, threads = gridDim.x * kSortThreads;
  for (int32_t row = used + thread; row < params.rows; row += threads) params.order[row] = kUnused;
  const int32_t blocks = params.block.quotient(params.rows);
  for (int32_t block = params.block.quotient(used) + thread; block < blocks; block += threads)
    params.block_experts[block] = kUnused;
  if (params.block.value() == 1) return;
  // A warp pads the experts that its lanes stand for, one at a time.
#pragma unroll 1
  for (int lane = blockIdx.x; lane < kWarpSize; lane += gridDim.x) {
    const int32_t first = __shfl_sync(kAllLanes, padding, lane), end = params.padded(first);
    for (int32_t row = first + lane_id(); row < end; row += kWarpSize) params.order[row] = kUnused;
  }
}

// CTAs beyond the chunks only help to mark what is unused.
__global__ void __launch_bounds__(kSortThreads)
    place_chunks(const __grid_constant__ SortParams params, Chunks chunks) {
  __shared__ RunSorter::Storage storage;
  const int32_t first = lesser<int32_t>(blockIdx.x, chunks.count) * chunks.size;
  const int32_t end = lesser(first + chunks.size, params.count());
  RunSorter sorter(params, storage, first, end);
  wait_for_predecessor();
  int32_t expert = sorter.own_expert(first);
  params.count() <= kMostRecounted ? sorter.recount() : sorter.add_up(chunks.count, blockIdx.x);
  const int32_t used = sorter.lay_out();
#pragma unroll 1
  for (int32_t round = first; round < end; round += kSortRound) {
    sorter.place(round, expert);
    expert = sorter.own_expert(round + kSortRound);
  }
  if (params.order != nullptr) mark_unused(params, sorter.padding(), used);
}

}  // namespace

void run_cuda(const SortParams& params, const Stream& stream) {
  constexpr int32_t kMarkedRowsPerCta = 8 * kSortThreads;
  const Chunks chunks = chunks_for(params.count());
  if (params.count() > kMostRecounted)
    launch<count_chunks>({.grid = dim3(chunks.count), .block = kSortThreads}, stream, params, chunks.size);
  const int32_t ctas = clamped(greater(chunks.count, params.rows / kMarkedRowsPerCta), 1, kMaxSortChunks);
  launch<place_chunks>({.grid = dim3(ctas), .block = kSortThreads}, stream, params, chunks);
}

}  // namespace kernrt::moe
