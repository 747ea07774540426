// device.h in a CPU-only build, where gpu_at refuses every GPU and the rest is never reached.
#include "kernels/common/device.h"
#include "kernels/common/error.h"

#ifndef KERNRT_CUDA_ARCHS
namespace kernrt {
namespace {

[[noreturn]] void refuse() {
  fail(ErrorKind::kRuntime,
       "the arrays are on a GPU, and this build has the CPU kernels only. Rebuild in kernrt's source folder, "
       "with nvcc on the PATH and your GPU's architecture: KERNRT_CUDA_ARCHS=90 pip install .");
}

}  // namespace

const Gpu& gpu_at(int) { refuse(); }
int gpu_count() { return 0; }
std::string describe_gpu(int) { refuse(); }
DeviceGuard::DeviceGuard(int) { refuse(); }
DeviceGuard::~DeviceGuard() = default;
bool is_capturing(void*) { refuse(); }
void copy_on_gpu(void*, const void*, size_t, void*) { refuse(); }
void copy_to_host(void*, const void*, size_t, void*) { refuse(); }

}  // namespace kernrt
#endif
