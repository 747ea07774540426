#include "kernels/gemm/hopper_kernel.cuh"

namespace kernrt::gemm {

void launch_float16(const Arguments& arguments, const Stream& stream) {
  launch_16bit<Element::kFloat16>(arguments, stream);
}

}  // namespace kernrt::gemm
