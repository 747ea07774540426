// The gated activation of as many rows as only the GPU knows: with expert parallelism, a small part of all.
#include "kernels/activation/source.cuh"
#include "kernels/moe/launches.h"
#include "kernels/moe/sorted_pack.cuh"

namespace kernrt::moe {
namespace {

// Several times what an SM holds, so that the last CTAs are short, and few enough that idle ones cost little.
constexpr int kThreadsPerSm = 8192;

template <class T, bool kQuantises>
__global__ void __launch_bounds__(kRowCtaThreads)
    activate_rows(const __grid_constant__ activation::GateInput input,
                  const __grid_constant__ SortedRows hidden, const int32_t* used_rows) {
  const auto column = static_cast<int32_t>(this_item() * kFullPack<T>);
  const PartialSpan span{column, hidden.width, input.interleaved || hidden.width % kFullPack<T> == 0};
  wait_for_predecessor();
  const int32_t rows = *used_rows;
#pragma unroll 1
  for (int32_t row = this_row(); row < rows; row += gridDim.z * gridDim.y * blockDim.y) {
    const activation::GateSource<T> source(input, row);
    SortedPack<T, kQuantises>(hidden, source.values(source.load(span), {})).store(hidden, row, column);
  }
}

}  // namespace

void activate(const Steps& steps, const Stream& stream) {
  const SortedRows& hidden = steps.hidden;
  if (hidden.width == 0) return;
  dispatch_sorted(steps.both.dtype, hidden, [&]<class T, bool kQuantises>() {
    const int32_t threads_per_row = round_up(ceil_div(hidden.width, kFullPack<T>), kWarpSize);
    const int32_t rows = lesser(steps.rows(), ceil_div(stream.gpu.sm_count * kThreadsPerSm, threads_per_row));
    launch<activate_rows<T, kQuantises>>(launch_shape(spread_packs<T>(rows, hidden.width, stream.gpu)),
                                         stream, steps.gate(), hidden, steps.used_rows());
  });
}

}  // namespace kernrt::moe
