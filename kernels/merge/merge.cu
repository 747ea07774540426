#include "kernels/common/pack.cuh"
#include "kernels/common/row_tiling.cuh"
#include "kernels/merge/config.h"

namespace kernrt::merge {
namespace {

template <class T, int kSize>
__global__ void __launch_bounds__(kRowCtaThreads) merge_states(const __grid_constant__ Params params) {
  using Values = Pack<T, kSize>;
  const uint32_t row = this_row();
  const bool has_row = row < params.shape.rows;
  const T* a = params.a.out.at<T>(row);
  const T* b = params.b.out.at<T>(row);
  T* out = params.merged.out.at<T>(row);
  wait_for_predecessor();

  Weights weights{};
  if (has_row) {
    const float lse_a = *params.a.lse.at<float>(row), lse_b = *params.b.lse.at<float>(row);
    weights = weigh(lse_a, lse_b);
#pragma unroll 1
    for (int64_t column = threadIdx.x * kSize; column < params.shape.width; column += blockDim.x * kSize) {
      const Values from_a = weights.a == 0.f ? Values{} : Values::load(a + column);
      const Values from_b = weights.b == 0.f ? Values{} : Values::load(b + column);
      Values::of([&](int at) {
        return fmaf(weights.a, from_a[at], weights.b * from_b[at]);
      }).store(out + column);
    }
  }
  __syncwarp();  // the merged log-sum-exp may replace an input
  if (has_row && threadIdx.x == 0) *params.merged.lse.at<float>(row) = weights.lse;
}

// Each lane adds its columns of the states in their order.
template <class T, int kSize>
__global__ void __launch_bounds__(kRowCtaThreads) merge_stack(const __grid_constant__ StackParams params) {
  using Values = Pack<T, kSize>;
  constexpr int kLoadsInFlight = 4;
  const uint32_t row = this_row();
  const bool has_row = row < params.shape.rows;
  T* out = params.merged.out.at<T>(row);
  wait_for_predecessor();

  float lse = 0.f;
  if (has_row) {
    const StackRow stack(params, row);
    lse = stack.merged_lse();
#pragma unroll 1
    for (int64_t column = threadIdx.x * kSize; column < params.shape.width; column += blockDim.x * kSize) {
      float sums[kSize] = {};
#pragma unroll 1
      for (int32_t left = params.count; left > 0; left -= kLoadsInFlight) {
        const int32_t first = params.count - left;
        float weights[kLoadsInFlight];
        Values values[kLoadsInFlight];
#pragma unroll
        for (int step = 0; step < kLoadsInFlight; ++step) {
          weights[step] = step < left ? stack.weight_of(first + step) : 0.f;
        }
#pragma unroll
        for (int step = 0; step < kLoadsInFlight; ++step) {
          values[step] =
              weights[step] == 0.f ? Values{} : Values::load(stack.out_of<T>(first + step) + column);
        }
#pragma unroll
        for (int step = 0; step < kLoadsInFlight; ++step) {
#pragma unroll
          for (int at = 0; at < kSize; ++at) sums[at] = fmaf(weights[step], values[step][at], sums[at]);
        }
      }
      Values::of([&](int at) { return sums[at]; }).store(out + column);
    }
  }
  __syncwarp();  // the merged log-sum-exp may replace an input
  if (has_row && threadIdx.x == 0 && params.merged.lse) *params.merged.lse.at<float>(row) = lse;
}

}  // namespace

void run_cuda(const Params& params, const Stream& stream) {
  const LaunchShape shape = launch_shape(choose(params.shape, stream.gpu));
  dispatch_pack(params.shape.dtype, params.shape.aligned,
                [&]<class T, int kSize>() { launch<merge_states<T, kSize>>(shape, stream, params); });
}

void run_cuda(const StackParams& params, const Stream& stream) {
  const LaunchShape shape = launch_shape(choose(params.shape, stream.gpu));
  dispatch_pack(params.shape.dtype, params.shape.aligned,
                [&]<class T, int kSize>() { launch<merge_stack<T, kSize>>(shape, stream, params); });
}

}  // namespace kernrt::merge
