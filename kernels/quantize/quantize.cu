#include "kernels/quantize/sink.cuh"
#include "kernels/quantize/sweep.h"

namespace kernrt::quantize {
namespace {

template <class T>
struct PlainSource : SourceDefaults {
  using Element = T;
  using Params = Rows;
  using Input = Pack<T>;
  const T* x;

  __device__ __forceinline__ PlainSource(const Rows& rows, uint32_t row) : x(rows.at<T>(row)) {}

  __device__ __forceinline__ void prefetch(int column) const { kernrt::prefetch(x + column); }

  template <class Span>
  __device__ __forceinline__ Input load(Span span) const {
    return span.load(x);
  }

  __device__ __forceinline__ Values<T> values(const Input& input, Weights) const {
    return Values<T>::of([&](int at) { return input[at]; });
  }
};

// Each CTA writes one partial maximum, even if it has no work, so the scratch may be dirty.
template <class T, int kSize>
__global__ void __launch_bounds__(kMaxRowLanes)
    find_partial_maxima(Sweep sweep, float* partial_maxima, const __grid_constant__ Rows x) {
  Sweep::Place place = sweep.start(blockIdx.x * blockDim.x + threadIdx.x);
  wait_for_predecessor();

  float magnitude = 0.f;
  while (sweep.has(place)) {
    Pack<T, kSize> packs[kSweepLoadsInFlight] = {};
#pragma unroll
    for (auto& pack : packs) {
      if (sweep.has(place)) pack = Pack<T, kSize>::load(x.at<T>(place.row) + place.item * kSize);
      place = sweep.next(place);
    }
#pragma unroll
    for (const auto& pack : packs) {
#pragma unroll
      for (int at = 0; at < kSize; ++at) magnitude = max_or_nan(magnitude, fabsf(pack[at]));
    }
  }
  magnitude = max_over_lanes(magnitude, blockDim.x);
  if (threadIdx.x == 0) partial_maxima[blockIdx.x] = magnitude;
}

}  // namespace

void run_cuda(const Params<Rows>& params, const Stream& stream) {
  const RowShape& shape = params.shape;
  if (params.target.scaling == Scaling::kPerTensor) {
    const Sweep sweep(shape);
    const LaunchShape grid{.grid = dim3(kPartialMaxima), .block = dim3(sweep.cta_threads)};
    dispatch_pack(shape.dtype, shape.aligned, [&]<class T, int kSize>() {
      launch<find_partial_maxima<T, kSize>>(grid, stream, sweep, params.target.partial_maxima, params.input);
    });
  }
  Config config = choose(shape, params.target, stream.gpu);
  // In a decode step it stands between attention and a product, which can then start as attention ends.
  config.launch.releases_early = shape.rows <= kMostDecodedTokens;
  dispatch_float(shape.dtype, [&]<class T>() { launch_quantiser<PlainSource<T>>(params, config, stream); });
}

}  // namespace kernrt::quantize
