// A thread has one item of params.h, and a warp's items are neighbours in the array that is read.
#include "kernels/common/convert.cuh"
#include "kernels/common/row_tiling.cuh"
#include "kernels/int4/params.h"

namespace kernrt::four_bit {
namespace {

__global__ void __launch_bounds__(kRowCtaThreads) pack(const __grid_constant__ PackParams params) {
  wait_for_predecessor();
  if (this_row() < params.rows && this_item() < params.runs) params.pack(this_row(), this_item());
}

__global__ void __launch_bounds__(kRowCtaThreads) repack(const __grid_constant__ RepackParams params) {
  wait_for_predecessor();
  if (this_row() < params.bands() && this_item() < params.source.columns)
    params.repack(this_row(), this_item());
}

// Eight 16-bit values.
struct alignas(kPackBytes) Pairs {
  uint32_t at[kPerWord / 2];
};

template <bool kAligned>
__device__ __forceinline__ Pairs load_pairs(const uint16_t* source, int64_t stride) {
  Pairs pairs;
  if constexpr (kAligned) {
    pairs = *reinterpret_cast<const Pairs*>(source);
  } else {
#pragma unroll
    for (int pair = 0; pair < kPerWord / 2; ++pair)
      pairs.at[pair] = source[2 * pair * stride] | uint32_t{source[(2 * pair + 1) * stride]} << 16;
  }
  return pairs;
}

template <bool kAligned>
__device__ __forceinline__ void store_pairs(uint16_t* target, const Pairs& pairs) {
  if constexpr (kAligned) {
    *reinterpret_cast<Pairs*>(target) = pairs;
  } else {
#pragma unroll
    for (int index = 0; index < kPerWord; ++index) target[index] = pairs.at[index / 2] >> 16 * (index % 2);
  }
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kRowCtaThreads)
    dequantize(const __grid_constant__ DequantizeParams params) {
  constexpr int kTurns = DequantizeParams::kStripRows;
  wait_for_predecessor();
  if (this_row() >= params.strips() || this_item() >= params.words()) return;
  DequantizeParams::Place places[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) places[turn] = params.place_of(this_row(), turn, this_item());
  uint32_t values[kTurns], zeros[kTurns];
  Pairs scales[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    values[turn] = *places[turn].values;
    zeros[turn] = *places[turn].zeros;
    scales[turn] = load_pairs<kAligned>(places[turn].scales, params.source.scales.column_stride);
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    Pairs results;
#pragma unroll
    for (int pair = 0; pair < kPerWord / 2; ++pair) {
      const float2 scale = unpack_pair<T>(scales[turn].at[pair]);
      results.at[pair] = pack_pair<T>(awq_difference(values[turn], zeros[turn], 2 * pair) * scale.x,
                                      awq_difference(values[turn], zeros[turn], 2 * pair + 1) * scale.y);
    }
    store_pairs<kAligned>(places[turn].out, results);
  }
}

}  // namespace

void run_cuda(const PackParams& params, const Stream& stream) {
  launch<pack>(launch_shape(spread_items(params.rows, params.runs, stream.gpu)), stream, params);
}

void run_cuda(const RepackParams& params, const Stream& stream) {
  launch<repack>(launch_shape(spread_items(params.bands(), params.source.columns, stream.gpu)), stream,
                 params);
}

void run_cuda(const DequantizeParams& params, const Stream& stream) {
  const LaunchShape shape = launch_shape(spread_items(params.strips(), params.words(), stream.gpu));
  dispatch_16bit(params.source.dtype, [&]<class T>() {
    if (params.aligned) return launch<dequantize<T, true>>(shape, stream, params);
    launch<dequantize<T, false>>(shape, stream, params);
  });
}

}  // namespace kernrt::four_bit
