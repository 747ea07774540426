#include <cuda_runtime.h>

#include <array>
#include <mutex>

#include "kernels/common/device.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/plain_launch.h"

namespace kernrt {
namespace {

// Machine code runs on later minor versions of its own major version. No PTX is embedded.
bool has_kernels_for(int arch) {
  for (int built : {__CUDA_ARCH_LIST__}) {
    if (built / 100 == arch / 10 && built / 10 <= arch) return true;
  }
  return false;
}

Gpu query_gpu(int index) {
  auto attribute = [index](cudaDeviceAttr which) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, index), "querying the GPU");
    return value;
  };
  return {
      .index = index,
      .arch =
          10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor),
      .sm_count = attribute(cudaDevAttrMultiProcessorCount),
      .shared_bytes_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),

  };
}

}  // namespace

const Gpu& gpu_at(int index) {
  static std::array<Gpu, kMaxGpus> gpus;
  static std::array<std::once_flag, kMaxGpus> queried;
  require(index >= 0 && index < kMaxGpus, "the GPU's index is ", index, ", expected 0 to ", kMaxGpus - 1);
  std::call_once(queried[index], [index] { gpus[index] = query_gpu(index); });
  const Gpu& gpu = gpus[index];
  if (gpu.arch < 80)
    fail(ErrorKind::kRuntime, "GPU ", index, " is sm_", gpu.arch, ", expected sm_80 or later");
  if (!has_kernels_for(gpu.arch)) {
#ifdef KERNRT_USER_LIBRARY
    fail(ErrorKind::kRuntime, "GPU ", index, " is sm_", gpu.arch, ", and the op was compiled for ",
         KERNRT_CUDA_ARCHS, " only. Compile it with KERNRT_CUDA_ARCHS=", gpu.arch);
#else
    fail(ErrorKind::kRuntime, "GPU ", index, " is sm_", gpu.arch, ", and this build has kernels for ",
         KERNRT_CUDA_ARCHS, " only. Rebuild in kernrt's source folder: KERNRT_CUDA_ARCHS=", gpu.arch,
         " pip install .");
#endif
  }
  return gpu;
}

int gpu_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

std::string describe_gpu(int index) {
  cudaDeviceProp properties;
  check_cuda(cudaGetDeviceProperties(&properties, index), "querying the GPU");
  const int arch = 10 * properties.major + properties.minor;
  return std::string(properties.name) + ", sm_" + std::to_string(arch) +
         (has_kernels_for(arch) ? "" : " (no kernels in this build)");
}

DeviceGuard::DeviceGuard(int index) {
  int current = 0;
  check_cuda(cudaGetDevice(&current), "finding the current GPU");
  if (current == index) return;
  check_cuda(cudaSetDevice(index), "selecting the GPU");
  previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

void check_plain_launches() { check_cuda(cudaGetLastError(), "launching a kernel"); }

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status;
  check_cuda(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

void copy_on_gpu(void* target, const void* source, size_t bytes, void* stream) {
  check_cuda(
      cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(stream)),
      "copying an array");
}

void copy_to_host(void* host, const void* device, size_t bytes, void* stream) {
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  check_cuda(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, cuda_stream),
             "copying to the host");
  check_cuda(cudaStreamSynchronize(cuda_stream), "waiting for the stream");
}

}  // namespace kernrt
