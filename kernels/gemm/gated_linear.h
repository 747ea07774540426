// A dense product and the gated activation of its result: one launch where that pays, and else two.
#pragma once

#include "kernels/activation/params.h"
#include "kernels/gemm/params.h"

namespace kernrt::gemm {

struct GatedLinearParams {
  Params product;  // of one batch. Its `out` is scratch, which the activation reads
  activation::Params activation;
};

inline void run_cpu(const GatedLinearParams& params) {
  run_cpu(params.product);
  run_cpu(params.activation);
}

void run_cuda(const GatedLinearParams& params, const Stream& stream);

}  // namespace kernrt::gemm
