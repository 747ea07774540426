// The planner as one CTA, and the kernels that derive its requests.
#include <cub/block/block_scan.cuh>

#include "kernels/attention/derived.h"
#include "kernels/common/launch.cuh"

namespace kernrt::attention {
namespace {

constexpr int kThreads = 416;  // one for each item, at a batch of 256

struct BlockTeam {
  template <class Body>
  __device__ void for_each(int32_t count, Body body) {
    for (int32_t index = threadIdx.x; index < count; index += kThreads) body(index);
  }

  __device__ void sync() { __syncthreads(); }

  template <class Load, class Store>
  __device__ auto scan(int32_t count, Load load, Store store) {
    using Value = decltype(load(0));
    using Scan = cub::BlockScan<Value, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    Value sum{};
    for (int32_t first = 0; first < count; first += kThreads) {
      const int32_t index = first + threadIdx.x;
      Value before, total;
      Scan(storage).ExclusiveScan(index < count ? load(index) : Value{}, before, Value{}, cuda::std::plus<>{},
                                  total);
      if (index < count) store(index, sum + before);
      sum = sum + total;
      __syncthreads();
    }
    return sum;
  }
};

__global__ void __launch_bounds__(kThreads, 1) plan_kernel(const __grid_constant__ PlanParams params) {
  wait_for_predecessor();
  BlockTeam team;
  plan(params, team);
}

__global__ void __launch_bounds__(kThreads, 1) prefix_kernel(const __grid_constant__ PrefixParams params) {
  wait_for_predecessor();
  BlockTeam team;
  share_prefixes(params, team);
}

__global__ void __launch_bounds__(kThreads, 1) note_kernel(const __grid_constant__ SparseParams params) {
  wait_for_predecessor();
  BlockTeam team;
  note_requests(params.given, params.notes, params.block_tokens, team);
}

constexpr int kRowsInCta = 4;

__global__ void __launch_bounds__(kRowsInCta* kWarpSize)
    block_row_kernel(const __grid_constant__ SparseParams params) {
  wait_for_predecessor();
  const int index = blockIdx.x * kRowsInCta + warp_id();
  if (index > params.rows) return;
  const BlockRow row(params, index);
  row.write(__all_sync(kAllLanes, row.keep_blocks(lane_id(), kWarpSize)), lane_id(), kWarpSize);
}

}  // namespace

void run_cuda(const PlanParams& params, const Stream& stream) {
  launch<plan_kernel>({.grid = 1, .block = kThreads}, stream, params);
}

void run_cuda(const PrefixParams& params, const Stream& stream) {
  launch<prefix_kernel>({.grid = 1, .block = kThreads}, stream, params);
}

void run_cuda(const SparseParams& params, const Stream& stream) {
  launch<note_kernel>({.grid = 1, .block = kThreads}, stream, params);
  launch<block_row_kernel>({.grid = ceil_div(params.rows + 1, kRowsInCta), .block = kRowsInCta * kWarpSize},
                           stream, params);
}

}  // namespace kernrt::attention
