// For writing an op of one's own, in C++20 or CUDA, which kernrt.jit or CMake's kernrt_add_op compiles.
//
// docs/jit-reference.md lists what is public. The rest of what this header brings in may change.
#pragma once

#include "ffi/runtime/export.h"
#include "kernels/common/scalar.h"
#include "kernels/common/thread_pool.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>
#endif

namespace kernrt {

using ffi::Call;
using ffi::certainly_overlap;
using ffi::Declaration;
using ffi::kAnySize;
using ffi::Tensor;

#ifdef __CUDACC__
inline cudaStream_t cuda_stream(const Stream& stream) { return static_cast<cudaStream_t>(stream.handle); }
#endif

}  // namespace kernrt
