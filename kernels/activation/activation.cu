#include <numbers>

#include "kernels/activation/config.h"
#include "kernels/common/approximate.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/row_tiling.cuh"

namespace kernrt::activation {
namespace {

__device__ __forceinline__ float silu(float x) {
  return x * approximate_reciprocal(1.f + approximate_exp2(x * -std::numbers::log2e_v<float>));
}

template <class T, int kSize>
__global__ void __launch_bounds__(kRowCtaThreads) silu_and_mul(const __grid_constant__ Params params) {
  using Values = Pack<T, kSize>;
  const uint32_t row = this_row();
  const int64_t column = this_item() * kSize;
  const T* x = params.x.at<T>(row) + column;
  T* out = params.out.at<T>(row) + column;
  wait_for_predecessor();
  if (row >= params.shape.rows || column >= params.shape.width) return;

  const Values gate = Values::load(x), up = Values::load(x + params.shape.width);
  Values::of([&](int at) { return silu(gate[at]) * up[at]; }).store(out);
}

}  // namespace

void run_cuda(const Params& params, const Stream& stream) {
  const LaunchShape shape = launch_shape(choose(params.shape, stream.gpu));
  dispatch_pack(params.shape.dtype, params.shape.aligned,
                [&]<class T, int kSize>() { launch<silu_and_mul<T, kSize>>(shape, stream, params); });
}

}  // namespace kernrt::activation
