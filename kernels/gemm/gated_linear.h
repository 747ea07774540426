// A dense product and the gated activation of its result: one launch where that pays, and else two.
#pragma once

#include "kernels/gemm/params.h"
#include "kernels/quantize/params.h"

namespace kernrt::gemm {

template <class Activation>
struct GatedLinearParams {
  Params product;  // of one batch. Its `out` is scratch, which the activation reads
  Activation activation;
};

template <class Activation>
void run_cpu(const GatedLinearParams<Activation>& params) {
  run_cpu(params.product);
  run_cpu(params.activation);
}

void run_cuda(const GatedLinearParams<activation::Params>& params, const Stream& stream);
void run_cuda(const GatedLinearParams<quantize::Params<activation::GateInput>>& params, const Stream& stream);

}  // namespace kernrt::gemm
