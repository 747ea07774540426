#include "kernels/gemm/hopper_kernel.cuh"

namespace kernrt::gemm {

void launch_8bit(const Arguments& arguments, const Stream& stream) {
  using enum Element;
  using enum Method;
  launch_among<Kind{kE4M3, kE4M3, kPromoted}, Kind{kE4M3, kE4M3, kBlocked}, Kind{kInt8, kInt8, kPlain},
               Kind{kE4M3, kE5M2, kPromoted}, Kind{kE5M2, kE4M3, kPromoted}, Kind{kE5M2, kE5M2, kPromoted}>(
      arguments, stream);
}

}  // namespace kernrt::gemm
