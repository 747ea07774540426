// The planner as one CTA.
#include <cub/block/block_scan.cuh>

#include "kernels/attention/planner.h"
#include "kernels/common/launch.cuh"

namespace kernrt::attention {
namespace {

constexpr int kThreads = 416;  // one for each item, at a batch of 256

struct BlockTeam {
  template <class Body>
  __device__ void for_each(int32_t count, Body body) {
    for (int32_t index = threadIdx.x; index < count; index += kThreads) body(index);
  }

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

__global__ void __launch_bounds__(kThreads) plan_kernel(const __grid_constant__ PlanParams params) {
  wait_for_predecessor();
  BlockTeam team;
  plan(params, team);
}

}  // namespace

void run_cuda(const PlanParams& params, const Stream& stream) {
  launch<plan_kernel>({.grid = 1, .block = kThreads}, stream, params);
}

}  // namespace kernrt::attention
