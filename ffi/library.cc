// What libkernrt.so has once for the whole process: its description, the last error and the thread pool.
#include "ffi/runtime/export.h"
#include "ffi/runtime/services.h"
#include "kernels/common/thread_pool.h"

namespace kernrt::ffi {
namespace {

thread_local std::string last_error;

int cuda_archs(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
#ifdef KERNRT_CUDA_ARCHS
  return return_text(KERNRT_CUDA_ARCHS, result);
#else
  return return_text("", result);
#endif
}

// One line for each GPU.
int gpus(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  return guarded_for_ffi("gpus", [&] {
    std::string lines;
    for (int index = 0; index < gpu_count(); ++index) lines += describe_gpu(index) + "\n";
    return_text(lines, result);
  });
}

int version(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  return return_text(KERNRT_VERSION, result);
}

}  // namespace

bool register_function(const char* name, TVMFFISafeCallType function) {
  TVMFFIObjectHandle object = nullptr;
  if (TVMFFIFunctionCreate(nullptr, function, nullptr, &object) != 0) return false;
  const std::string global_name = std::string("kernrt.") + name;
  const TVMFFIByteArray bytes{global_name.data(), global_name.size()};
  const int status = TVMFFIFunctionSetGlobal(&bytes, object, /*allow_override=*/1);
  TVMFFIObjectDecRef(object);
  return status == 0;
}

}  // namespace kernrt::ffi

KERNRT_EXPORT_FUNCTION(declarations, kernrt::ffi::return_declarations);
KERNRT_EXPORT_FUNCTION(cuda_archs, kernrt::ffi::cuda_archs);
KERNRT_EXPORT_FUNCTION(gpus, kernrt::ffi::gpus);
KERNRT_EXPORT_FUNCTION(version, kernrt::ffi::version);

KERNRT_EXPORTED const char* kernrt_last_error() { return kernrt::ffi::last_error.c_str(); }
KERNRT_EXPORTED const char* kernrt_version() { return KERNRT_VERSION; }

void kernrt_set_last_error(const char* message) { kernrt::ffi::last_error = message; }

int kernrt_parallel_for(int64_t count, int64_t grain, KernrtRangeFunction function, void* context) {
  struct Stopped {};
  return kernrt::ffi::guarded_for_c("parallel_for", [&] {
    try {
      kernrt::parallel_for(count, grain, [&](int64_t begin, int64_t end) {
        if (function(context, begin, end) != 0) throw Stopped{};
      });
    } catch (const Stopped&) {
      // The caller knows why.
    }
  });
}
