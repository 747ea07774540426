// The only way that kernrt launches a kernel.
//
// On sm_90 and later a kernel may start while its predecessor in the stream still runs. So every thread of
// every kernel, an idle one too, calls wait_for_predecessor() before it touches global memory or exits.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "kernels/common/device.h"
#include "kernels/common/error.h"

namespace kernrt {

inline constexpr int kMaxGpus = 64;
inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(ErrorKind::kRuntime, "CUDA failed while ", action, ": ", cudaGetErrorString(status));
}

// Returns once all earlier work in the stream is complete and visible. The successor may then be scheduled.
__device__ __forceinline__ void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarpSize; }

// The compiler cannot move this out of a loop, so what is derived from it holds no register in between.
__device__ __forceinline__ int lane_id_afresh() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarpSize);
  return lane;
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;  // dynamic; above 48 KB, the same at every launch of a kernel
  int cluster = 1;       // CTAs along x; sm_90 and later
};

// An empty grid launches nothing.
template <auto kKernel, class... Args>
void launch(const LaunchShape& shape, const Stream& stream, const Args&... args) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;

  static std::atomic<uint64_t> gpus_with_large_shared{0};
  const uint64_t gpu_bit = uint64_t{1} << stream.gpu.index;
  if (shape.shared_bytes > 48 * 1024 && !(gpus_with_large_shared.load() & gpu_bit)) {
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes),
               "reserving shared memory");
    gpus_with_large_shared |= gpu_bit;
  }

  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (stream.gpu.arch >= 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{
      .gridDim = shape.grid,
      .blockDim = shape.block,
      .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
      .stream = static_cast<cudaStream_t>(stream.handle),
      .attrs = attributes,
      .numAttrs = count,
  };
  check_cuda(cudaLaunchKernelEx(&config, kKernel, args...), "launching a kernel");
}

}  // namespace kernrt
