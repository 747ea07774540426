// The only way that kernrt launches a kernel.
//
// On sm_90 and later a kernel may start while its predecessor in the stream still runs. So every thread of
// every kernel, an idle one too, calls wait_for_predecessor() before it exits, writes global memory, or
// trusts what it reads there.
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

#if __CUDA_ARCH__ >= 900
inline constexpr bool kLaunchesEarly = true;
#else
inline constexpr bool kLaunchesEarly = false;
#endif

// The successor may be scheduled once every CTA has called this or exited. Its own wait is unaffected.
__device__ __forceinline__ void let_successor_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once all earlier work in the stream is complete and visible.
__device__ __forceinline__ void wait_and_hold_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, and the successor may then be scheduled.
__device__ __forceinline__ void wait_for_predecessor() {
  wait_and_hold_successor();
  let_successor_start();
}

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarpSize; }

// The compiler cannot move this out of a loop, so what is derived from it holds no register in between.
__device__ __forceinline__ int lane_id_afresh() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarpSize);
  return lane;
}

// For a value that all lanes share. It tells the compiler so, which can then keep it, and whatever depends on
// it alone, in the warp's uniform registers.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// Hides where a lane's value came from, or ptxas would work it out again at each use to spare its register.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  return __shfl_sync(kAllLanes, value, lane_id());
}

__device__ __forceinline__ int warp_id() { return uniform(threadIdx.x / kWarpSize); }

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;                  // dynamic
  dim3 cluster = 1;                      // up to 8 CTAs; sm_90 and later
  int most_shared_bytes = shared_bytes;  // above 48 KB, the same at every launch of a kernel
  // An SM divides its memory between L1 and CTAs only while it is empty. So without this, a small kernel
  // keeps a successor that starts early off its SMs, and crowds it onto the others.
  bool leaves_room = false;
};

// An empty grid launches nothing.
template <auto kKernel, class... Args>
void launch(const LaunchShape& shape, const Stream& stream, const Args&... args) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;

  static std::atomic<uint64_t> prepared_gpus;
  const uint64_t gpu_bit = uint64_t{1} << stream.gpu.index;
  if (shape.most_shared_bytes > 48 * 1024 && !(prepared_gpus.load() & gpu_bit)) {
    check_cuda(
        cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.most_shared_bytes),
        "preparing a kernel");
    prepared_gpus |= gpu_bit;
  }

  cudaLaunchAttribute attributes[3];
  unsigned count = 0;
  if (stream.gpu.arch >= 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster.x * shape.cluster.y * shape.cluster.z > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {shape.cluster.x, shape.cluster.y, shape.cluster.z};
  }
  if (shape.leaves_room && stream.gpu.arch >= 90) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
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
