#include "kernels/gemm/hopper_kernel.cuh"

namespace kernrt::gemm {

void launch_bfloat16(const Arguments& arguments, const Stream& stream) {
  launch_16bit<Element::kBFloat16>(arguments, stream);
}

}  // namespace kernrt::gemm
