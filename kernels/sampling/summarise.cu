// The one pass over all of a row, at the speed of memory: a warp for each slice.
#include "kernels/sampling/slices.cuh"

namespace kernrt::sampling {
namespace {

// Enough to keep memory busy while the predecessor ends. L2 stays coherent with what that writes later.
__device__ __forceinline__ void prefetch_first_rows(const Input& input, uint32_t row, int32_t slice,
                                                    const char* data) {
  constexpr int64_t kEarlyBytes = 4 << 20;
  const int element_bytes = size_of(input.shape.dtype);
  const int64_t row_bytes = int64_t{input.shape.vocabulary} * element_bytes;
  if (row >= input.summarised_rows() || row * row_bytes >= kEarlyBytes) return;
  if (input.indices.rows && !input.summarises_sources) return;
  const int64_t end = lesser(int64_t{slice + 1} * kSliceTokens * element_bytes, row_bytes);
  for (int64_t at = int64_t{slice} * kSliceTokens * element_bytes + lane_id() * kPrefetchBytes; at < end;
       at += kWarpSize * kPrefetchBytes) {
    prefetch(data + at);
  }
}

template <bool kDraws>
__global__ void __launch_bounds__(kRowCtaThreads, 4)
    summarise(const __grid_constant__ Input input, const __grid_constant__ Seeds seeds) {
  const uint32_t row = this_row();
  const auto slice = static_cast<int32_t>(this_item() / kWarpSize);
  const char* data = input.values.at<const char>(row);
  Weigher weigher(input.shape.of_probs, input.temperature.scalar);
  if constexpr (kLaunchesEarly) prefetch_first_rows(input, row, slice, data);
  wait_for_predecessor();
  if (row >= input.summarised_rows() || slice >= input.shape.slices()) return;
  const int32_t source = input.summarises_sources ? row : input.source_of(row);
  if (source < 0) return;
  if (source != row) data = input.values.at<const char>(source);

  const float temperature = input.temperature.of(input.summarises_sources ? 0 : row, LoadFloat{});
  const RandomBits random = kDraws ? seeds.of_row(row) : RandomBits{};
  float block[kBlockTokens];
  RowValues(input.shape, data).load(token_of(slice, lane_id(), 0), block);
  if (input.temperature.array) weigher = Weigher(input.shape.of_probs, temperature);
  summarise_slice<kDraws>(input, input.first_slice(row, source), slice, block, temperature, weigher, random);
}

}  // namespace

void launch_summarise(const Input& input, const Stream& stream, const Seeds* seeds) {
  const LaunchShape shape = launch_shape(tile_slices(input.summarised_rows(), input.shape, stream.gpu));
  if (seeds != nullptr) return launch<summarise<true>>(shape, stream, input, *seeds);
  launch<summarise<false>>(shape, stream, input, Seeds{});
}

}  // namespace kernrt::sampling
