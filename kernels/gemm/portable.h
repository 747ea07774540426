// The matrix products of every GPU from sm_80. They need no scratch, and at most 99 KB of shared memory.
#pragma once

#include "kernels/gemm/params.h"

namespace kernrt::gemm {

// There must be tokens, columns and batches. The depth may be 0.
void run_portable(const Params& params, const Stream& stream);

}  // namespace kernrt::gemm
