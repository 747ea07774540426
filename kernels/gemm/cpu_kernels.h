// An instruction set's kernels for each pair of operand types.
#pragma once

#include "kernels/gemm/cpu_packed.h"
#include "kernels/gemm/cpu_streamed.h"

namespace kernrt::gemm {

template <class Math, class X, class Weight = X>
CpuKernels kernels_of() {
  return {StreamedKernel<Math, X, Weight>::run, PackedKernel<Math, X, Weight>::run};
}

template <class Math, class X>
CpuKernels kernels_of_16bit(const Params& params) {
  return params.weight.element == Element::kInt4 ? kernels_of<Math, X, Int4<X>>() : kernels_of<Math, X>();
}

template <class Isa>
CpuKernels kernels_for(const Params& params) {
  switch (params.x.element) {
    case Element::kFloat32: return kernels_of<FloatMath<Isa>, float>();
    case Element::kFloat16: return kernels_of_16bit<FloatMath<Isa>, Half>(params);
    case Element::kBFloat16: return kernels_of_16bit<FloatMath<Isa>, BFloat16>(params);
    case Element::kInt8: return kernels_of<IntegerMath<Isa>, int8_t>();
    default: return kernels_of<FloatMath<Isa>, Fp8>();
  }
}

}  // namespace kernrt::gemm
