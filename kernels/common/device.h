// The CUDA runtime as the rest of kernrt sees it. Includes no CUDA header, so CPU-only builds share it.
#pragma once

#include <cstddef>
#include <string>

namespace kernrt {

#ifdef KERNRT_CUDA_ARCHS
inline constexpr bool kBuiltWithCuda = true;
#else
inline constexpr bool kBuiltWithCuda = false;
#endif

// What a `choose` function may know about a GPU.
struct Gpu {
  int index = 0;
  int arch = 0;  // 80, 86, 90, ...
  int sm_count = 0;
  int shared_bytes_per_sm = 0;
};

struct Stream {
  void* handle;  // a cudaStream_t
  Gpu gpu;
};

// Cached. Throws, saying how to rebuild, if the library holds no kernels for this GPU.
const Gpu& gpu_at(int index);

// Zero without a driver, and in a CPU-only build.
int gpu_count();
std::string describe_gpu(int index);

// Makes a GPU current, and restores the previous one.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = -1;
};

bool is_capturing(void* stream);

void copy_on_gpu(void* target, const void* source, size_t bytes, void* stream);

// Waits for the stream. Only KERNRT_CHECK=1 leads here.
void copy_to_host(void* host, const void* device, size_t bytes, void* stream);

}  // namespace kernrt
