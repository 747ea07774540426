#include "kernels/gemm/hopper_kernel.cuh"

namespace kernrt::gemm {

void launch_int4(const Arguments& arguments, const Stream& stream) {
  using enum Element;
  launch_among<Kind{kFloat16, kInt4, Method::kDequantised}, Kind{kBFloat16, kInt4, Method::kDequantised}>(
      arguments, stream);
}

}  // namespace kernrt::gemm
