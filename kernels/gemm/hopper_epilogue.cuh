// What both ways from a tile's sums to `out` begin with: hopper_stager.cuh and hopper_dumper.cuh. They give
// the same bits.
#pragma once

#include "kernels/gemm/elements.cuh"
#include "kernels/gemm/hopper_storage.cuh"

namespace kernrt::gemm {

// A consumer warp's place, and the scales and biases that it applies last.
template <class S>
struct Epilogue {
  static constexpr int kThreads = S::kConsumers * kWarpgroupSize;
  static constexpr bool kScalesLast = bits_of(S::kKind.x) == 8 && S::kMethod != Method::kBlocked;
  static constexpr int kShared = ceil_div(S::kEpilogueFactors, kWarpgroupSize);

  const Arguments& arguments;
  S& storage;
  const Role& role;
  const int warp;

  // For WGMMA's columns, which a warpgroup passes through shared memory: the tokens' scales, or if the tokens
  // are rows, the bits of the biases.
  uint32_t shared_factors[kShared];
  // For its rows, if they are the weights: each lane has one of its warp's, by band.
  float column_scale;
  uint32_t bias_bits;

  __device__ int own_thread() const { return warp * kWarpSize + lane_id_afresh(); }
  __device__ int first_column(int band) const {
    return (warp / 4 * S::kBands + band) * kBandColumns + warp % 4 * 16;
  }
  __device__ void sync_warpgroup() const { cutlass::arch::NamedBarrier::sync(kWarpgroupSize, warp / 4); }
  __device__ void sync_consumers() const { cutlass::arch::NamedBarrier::sync(kThreads, S::kConsumers); }
  __device__ float bias() const { return bias_of(arguments.params.bias, bias_bits); }

  __device__ static float to_real(S::Sum sum) {
    if constexpr (std::is_same_v<typename S::Sum, float>) return sum;
    return static_cast<float>(static_cast<int32_t>(sum));
  }

  // Before the mainloop, which hides the loads.
  __device__ __forceinline__ void load_factors(const Tile& tile) {
    const Params& params = arguments.params;
    const int lane = lane_id_afresh();
#pragma unroll
    for (int at = 0; at < kShared; ++at) {
      const int32_t index = at * kWarpgroupSize + warp % 4 * kWarpSize + lane;
      shared_factors[at] = __float_as_uint(1.f);
      if (S::kTokensAreRows && tile.first_column + index < params.columns)
        shared_factors[at] =
            load_bias_bits(params.bias, tile.matrix, S::row_of(arguments, tile.first_column + index));
      if (kScalesLast && params.x_scale && index < tile.tokens) {
        shared_factors[at] = static_cast<const uint32_t*>(
            params.x_scale.data)[params.x_scale.offset(tile.batch, tile.first_token + index)];
      }
    }
    const int32_t column = tile.first_column + first_column(lane / 16 % S::kBands) + lane % 16;
    column_scale = 1.f, bias_bits = 0;
    if (S::kTokensAreRows || column >= params.columns) return;
    if (kScalesLast && params.weight_scale)
      column_scale = static_cast<const float*>(
          params.weight_scale.data)[params.weight_scale.offset(tile.matrix, S::row_of(arguments, column))];
    bias_bits = load_bias_bits(params.bias, tile.matrix, S::row_of(arguments, column));
  }

  // Of a lane's upper and lower row in a band. A whole warp calls it.
  __device__ __forceinline__ void gather_row_factors(int band, int lane, float (&scales)[2],
                                                     float (&biases)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int owner = 16 * band + 8 * half + lane / 4;
      scales[half] = kScalesLast ? __shfl_sync(kAllLanes, column_scale, owner) : 1.f;
      biases[half] = __shfl_sync(kAllLanes, bias(), owner);
    }
  }

  // A warpgroup calls it.
  __device__ __forceinline__ void write_shared_factors(float* factors) const {
    const Params& params = arguments.params;
#pragma unroll
    for (int at = 0; at < kShared; ++at) {
      const int32_t index = at * kWarpgroupSize + own_thread() % kWarpgroupSize;
      if constexpr (S::kTokensAreRows) {
        factors[index] = bias_of(params.bias, shared_factors[at]);
      } else if (index < arguments.config.width) {
        factors[index] = params.alpha * __uint_as_float(shared_factors[at]);
      }
    }
  }

  // For a tile with no matrix.
  __device__ __forceinline__ void fill(const Tile& tile) const {
    const Params& params = arguments.params;
    if (role.part > 0) return;
    const Result<void*>& out = params.out;
    const bool is_bad = tile.matrix == kBadMatrix;
    const uint32_t bits = !is_bad ? 0 : out.element == Element::kInt32 ? ~0u : 0x7fff7fff;
    const int run = arguments.config.staged_chunks ? 8 : 1;  // staging promises whole runs of 16 bytes
#pragma unroll 1
    for (int32_t at = own_thread() * run; at < tile.tokens * S::kColumns; at += kThreads * run) {
      const int32_t column = tile.first_column + at % S::kColumns;
      if (column >= params.columns) continue;
      const int64_t offset = out.offset(0, tile.first_token + at / S::kColumns, 0) + column;
      if (run > 1) {
        *reinterpret_cast<uint4*>(static_cast<uint16_t*>(out.data) + offset) = {bits, bits, bits, bits};
      } else if (is_16bit(out.element)) {
        static_cast<uint16_t*>(out.data)[offset] = static_cast<uint16_t>(bits);
      } else {
        static_cast<uint32_t*>(out.data)[offset] = bits;
      }
    }
  }
};

}  // namespace kernrt::gemm
