// A row belongs to the lanes of one CTA. Lane l sums the squares of packs l, l + lanes, ... in order, and
// sum_over_lanes() does the rest. Both kernels keep this order, so alignment changes no bit.
//
// A thread writes only elements that it has read itself, which lets `out` be `x`.
#include "kernels/common/async_copy.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/row_tiling.cuh"
#include "kernels/norm/config.h"

namespace kernrt::norm {
namespace {

// One pack of what is normalised.
template <class T, bool kAdds>
struct Input {
  Pack<T> x, residual;

  __device__ __forceinline__ float operator()(int at) const { return kAdds ? x[at] + residual[at] : x[at]; }

  __device__ __forceinline__ float add_squares_to(float sum) const {
#pragma unroll
    for (int at = 0; at < kFullPack<T>; ++at) sum = fmaf((*this)(at), (*this)(at), sum);
    return sum;
  }

  __device__ __forceinline__ Pack<T> normalised(float scale, Pack<T> weight, float weight_offset) const {
    return Pack<T>::of([&](int at) { return (*this)(at)*scale * (weight[at] + weight_offset); });
  }
};

__device__ __forceinline__ float row_scale(float lane_squares, float inverse_width, float eps) {
  return rsqrtf(fmaf(sum_over_lanes(lane_squares), inverse_width, eps));
}

template <class T, bool kAdds, int kPacks>
__global__ void __launch_bounds__(kMaxLanes)
    normalise_in_registers(const __grid_constant__ Params params, float inverse_width) {
  const uint32_t row = this_row();
  // Threads beyond the last row stay for the sum, as those of an empty row.
  const int width = row < params.shape.rows ? static_cast<int>(params.shape.width) : 0;
  const T* x = params.x.at<T>(row);
  T* residual = kAdds ? params.residual.at<T>(row) : nullptr;
  T* out = params.out.at<T>(row);
  const T* weight = static_cast<const T*>(params.weight);
  const auto column = [](int pack) -> int { return (pack * blockDim.x + threadIdx.x) * kFullPack<T>; };
  wait_for_predecessor();

  Input<T, kAdds> inputs[kPacks] = {};
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    if (column(pack) >= width) continue;
    inputs[pack].x = Pack<T>::load(x + column(pack));
    if (kAdds) inputs[pack].residual = Pack<T>::load(residual + column(pack));
    // The weights load during the sum, which hides a trip to L2 but not one to memory.
    if (row == 0) prefetch(weight + column(pack));
  }

  float squares = 0.f;
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    squares = inputs[pack].add_squares_to(squares);
    if (kAdds && column(pack) < width) Pack<T>::of(inputs[pack]).store(residual + column(pack));
  }
  Pack<T> weights[kPacks] = {};
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    if (column(pack) < width) weights[pack] = Pack<T>::load(weight + column(pack));
  }
  const float scale = row_scale(squares, inverse_width, params.eps);

#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    if (column(pack) >= width) continue;
    inputs[pack].normalised(scale, weights[pack], params.weight_offset).store(out + column(pack));
  }
}

// For rows that are too wide to hold, or not aligned.
template <class T, bool kAdds>
__global__ void __launch_bounds__(kMaxLanes)
    normalise_in_two_passes(const __grid_constant__ Params params, float inverse_width) {
  const uint32_t row = this_row();
  const int64_t width = row < params.shape.rows ? params.shape.width : 0;
  const int first = threadIdx.x * kFullPack<T>, step = blockDim.x * kFullPack<T>;
  const T* x = params.x.at<T>(row);
  T* residual = kAdds ? params.residual.at<T>(row) : nullptr;
  T* out = params.out.at<T>(row);
  const bool aligned = params.shape.aligned;
  const auto load = [&](const T* source, int64_t column) {
    return Pack<T>::load_up_to(source + column, width - column, aligned);
  };
  const auto load_input = [&](int64_t column) {
    return Input<T, kAdds>{load(x, column), kAdds ? load(residual, column) : Pack<T>{}};
  };
  wait_for_predecessor();

  float squares = 0.f;
#pragma unroll 1
  for (int64_t column = first; column < width; column += step)
    squares = load_input(column).add_squares_to(squares);
  const float scale = row_scale(squares, inverse_width, params.eps);

#pragma unroll 1
  for (int64_t column = first; column < width; column += step) {
    const Input<T, kAdds> input = load_input(column);
    const Pack<T> weight = load(static_cast<const T*>(params.weight), column);
    if (kAdds) Pack<T>::of(input).store_up_to(residual + column, width - column, aligned);
    input.normalised(scale, weight, params.weight_offset).store_up_to(out + column, width - column, aligned);
  }
}

template <class T, bool kAdds>
void launch_norm(const Params& params, const Stream& stream) {
  const Config config = choose(params.shape, stream.gpu);
  const LaunchShape shape = launch_shape(config.tiling);
  const float inverse_width = 1.f / params.shape.width;
  switch (config.held_packs) {
    case 2: return launch<normalise_in_registers<T, kAdds, 2>>(shape, stream, params, inverse_width);
    case 4: return launch<normalise_in_registers<T, kAdds, 4>>(shape, stream, params, inverse_width);
    default: return launch<normalise_in_two_passes<T, kAdds>>(shape, stream, params, inverse_width);
  }
}

}  // namespace

void run_cuda(const Params& params, const Stream& stream) {
  dispatch_float(params.shape.dtype, [&]<class T>() {
    params.residual ? launch_norm<T, true>(params, stream) : launch_norm<T, false>(params, stream);
  });
}

}  // namespace kernrt::norm
