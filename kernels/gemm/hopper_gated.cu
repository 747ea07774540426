#include "kernels/gemm/hopper_kernel.cuh"

namespace kernrt::gemm {

void launch_gated(const Arguments& arguments, const Stream& stream) {
  using enum Element;
  using enum Method;
  launch_among<Kind{kBFloat16, kBFloat16, kPlain, false, false, true},
               Kind{kFloat16, kFloat16, kPlain, false, false, true},
               Kind{kE4M3, kE4M3, kPromoted, false, false, true},
               Kind{kE4M3, kE4M3, kBlocked, false, false, true}>(arguments, stream);
}

}  // namespace kernrt::gemm
