// The ops on trees that read no probabilities, with a CTA for each request.
#include "kernels/speculation/config.h"
#include "kernels/speculation/cta.cuh"
#include "kernels/speculation/tree_build.h"
#include "kernels/speculation/tree_walk.h"

namespace kernrt::speculation {
namespace {

__global__ void __launch_bounds__(kTreeThreads) build_tree(const __grid_constant__ BuildParams params) {
  wait_for_predecessor();
  build(Cta{}, params, blockIdx.x);
}

__global__ void __launch_bounds__(kTreeThreads) walk_greedily(const __grid_constant__ TreeParams params) {
  wait_for_predecessor();
  const Cta cta;
  TreeWalk<Cta>(cta, params, blockIdx.x, true).greedy();
}

}  // namespace

void run_cuda(const BuildParams& params, const Stream& stream) {
  launch<build_tree>({dim3(params.batch), dim3(kTreeThreads), workspace_bytes(params.nodes)}, stream, params);
}

void run_greedy_cuda(const TreeParams& params, const Stream& stream) {
  launch<walk_greedily>({dim3(params.shape.batch), dim3(kTreeThreads), workspace_bytes(params.shape.nodes)},
                        stream, params);
}

}  // namespace kernrt::speculation
