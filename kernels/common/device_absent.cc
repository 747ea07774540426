// device.h in a CPU-only build, where gpu_at refuses every GPU and the rest is never reached.
#include "kernels/common/device.h"
#include "kernels/common/error.h"
#include "kernels/common/plain_launch.h"

#ifndef KERNRT_CUDA_ARCHS
namespace kernrt {
namespace {

[[noreturn]] void refuse() {
#ifdef KERNRT_USER_LIBRARY
  fail(ErrorKind::kRuntime,
       "the arrays are on a GPU, and the op was compiled without CUDA. Compile it as a .cu file, for your "
       "GPU's architecture: KERNRT_CUDA_ARCHS=90");
#else
  fail(ErrorKind::kRuntime,
       "the arrays are on a GPU, and this build has the CPU kernels only. Rebuild in kernrt's source folder, "
       "with your GPU's architecture: KERNRT_CUDA_ARCHS=90 pip install .");
#endif
}

}  // namespace

const Gpu& gpu_at(int) { refuse(); }
int gpu_count() { return 0; }
std::string describe_gpu(int) { refuse(); }
DeviceGuard::DeviceGuard(int) { refuse(); }
DeviceGuard::~DeviceGuard() = default;
void check_plain_launches() { refuse(); }
bool is_capturing(void*) { refuse(); }
void copy_on_gpu(void*, const void*, size_t, void*) { refuse(); }
void copy_to_host(void*, const void*, size_t, void*) { refuse(); }

}  // namespace kernrt
#endif
