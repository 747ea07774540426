// The one pass over all of a row, at the speed of memory: a warp for each slice.
#include "kernels/sampling/slices.cuh"

namespace kernrt::sampling {
namespace {

__global__ void __launch_bounds__(kRowCtaThreads) summarise(const __grid_constant__ Input input) {
  const uint32_t row = this_row();
  const auto slice = static_cast<int32_t>(this_item() / kWarpSize);
  wait_for_predecessor();
  if (row >= input.summarised_rows() || slice >= input.shape.slices()) return;
  const int32_t source = input.summarises_sources ? row : input.source_of(row);
  if (source < 0) return;

  const float temperature = input.temperature.of(input.summarises_sources ? 0 : row, LoadFloat{});
  float block[kBlockTokens];
  RowValues(input, source).load(token_of(slice, lane_id(), 0), block);
  float tops[2] = {block[0], block[1]};
#pragma unroll
  for (int at = 2; at < kBlockTokens; ++at) tops[at % 2] = fmaxf(tops[at % 2], block[at]);
  const float block_top = fmaxf(tops[0], tops[1]), top = greatest_in_warp(block_top);
  const int64_t index = input.first_slice(row, source) + slice;
  if (input.block_tops != nullptr) input.block_tops[index * kSliceBlocks + lane_id()] = block_top;
  const float mass = sum_in_warp(mass_of_block(block, Weigher(input.shape.of_probs, temperature, top)));
  if (lane_id() == 0) input.summaries[index] = {top, mass};
}

}  // namespace

void launch_summarise(const Input& input, const Stream& stream) {
  launch<summarise>(launch_shape(tile_slices(input.summarised_rows(), input.shape, stream.gpu)), stream,
                    input);
}

}  // namespace kernrt::sampling
