// Stores an aligned 16-bit result. It goes into shared memory a chunk of 64 columns by 64 tokens at a time,
// and tensor copies take it from there under the next tile's products.
#pragma once

#include "kernels/common/tensor_core.cuh"
#include "kernels/gemm/hopper_epilogue.cuh"

namespace kernrt::gemm {

template <class S>
class Stager {
 public:
  __device__ explicit Stager(const Epilogue<S>& epilogue)
      : epilogue_(epilogue),
        params_(epilogue.arguments.params),
        config_(epilogue.arguments.config),
        warp_(epilogue.warp) {}

  // Once the predecessor has finished.
  __device__ void prepare() const {}

  __device__ __forceinline__ void store(const Tile& tile, const S::Sums& sums) {
    float* factors = epilogue_.storage.epilogue_factors[warp_ / 4];
    if constexpr (kScalesLast) epilogue_.write_shared_factors(factors);
    const bool is_half = params_.out.element == Element::kFloat16,
               is_bare = !params_.bias && params_.alpha == 1.f;
    if constexpr (S::kTokensAreRows) {
      if (is_bare && !is_half) return stage_rows<BFloat16, true>(tile, sums);
      epilogue_.write_shared_factors(factors);
      epilogue_.sync_warpgroup();
      is_half ? stage_rows<Half, false>(tile, sums) : stage_rows<BFloat16, false>(tile, sums);
      epilogue_.sync_warpgroup();
    } else if constexpr (is_16bit(S::kKind.x)) {
      using T = Float16<S::kKind.x>;
      is_bare ? stage_transposed<T, true>(tile, sums) : stage_transposed<T, false>(tile, sums);
    } else {
      is_half ? stage_transposed<Half, false>(tile, sums) : stage_transposed<BFloat16, false>(tile, sums);
    }
  }

  // Shared memory must outlast the copies from it.
  __device__ __forceinline__ void drain() const { cute::tma_store_wait<0>(); }

 protected:
  static constexpr int kLinePacks = S::kChunkLineBytes / 16;
  static constexpr bool kScalesLast = Epilogue<S>::kScalesLast;

  // The swizzle: where within a token's line its `pack`th 16 bytes lie.
  __device__ static int place_in_line(int token, int pack) {
    return 16 * (pack ^ token / (8 / kLinePacks) % kLinePacks);
  }

  // Of the 16 tokens that a warp stores. If tokens are rows, it has written them itself.
  __device__ void sync_writers() const { S::kTokensAreRows ? __syncwarp() : epilogue_.sync_warpgroup(); }

  // Gives the address of a chunk that no copy reads any more.
  __device__ __forceinline__ uint32_t open_chunk() {
    if (config_.staged_chunks == 1) cute::tma_store_wait<0>();
    if (config_.staged_chunks == 2) cute::tma_store_wait<1>();
    cute::tma_store_wait<3>();
    sync_writers();
    const uint32_t index = warp_ / 4 * config_.staged_chunks + (chunks_done_++ & (config_.staged_chunks - 1));
    return shared_address(&epilogue_.storage) + S::kHeaderBytes + index * config_.chunk_bytes;
  }

  // Each warp has 16 of its tokens. Fewer are stored by hand, since a copy would overwrite the next group's.
  __device__ __forceinline__ void close_chunk(const Tile& tile, uint32_t chunk, int first_token,
                                              int first_column) const {
    hopper::fence_for_wgmma();
    sync_writers();
    const int32_t skipped = warp_ % 4 * kStoredTokens, tokens = tile.tokens - first_token - skipped;
    const int32_t token = tile.first_token + first_token + skipped;
    const int32_t column = (tile.first_column + first_column) / S::kColumnsPerWord;
    const int lane = lane_id_afresh();
    if (tokens >= kStoredTokens) {
      if (lane == 0)
        hopper::store_box(epilogue_.arguments.maps.out, {column, token, tile.batch},
                          chunk + skipped * S::kChunkLineBytes);
    } else if (column + lane % kLinePacks * 8 < params_.columns / S::kColumnsPerWord) {
#pragma unroll 1
      for (int row = lane / kLinePacks; row < tokens; row += kWarpSize / kLinePacks) {
        uint16_t* target =
            static_cast<uint16_t*>(params_.out.data) + params_.out.offset(tile.batch, token + row, 0);
        *reinterpret_cast<uint4*>(target + column + lane % kLinePacks * 8) = shared_at<uint4>(
            chunk + (skipped + row) * S::kChunkLineBytes + place_in_line(row, lane % kLinePacks));
      }
    }
    __syncwarp();
    cute::tma_store_arrive();
  }

  const Epilogue<S>& epilogue_;
  const Params& params_;
  const HopperConfig& config_;
  const int warp_;

 private:
  template <class T, bool kIsBare>
  __device__ __forceinline__ void stage_transposed(const Tile& tile, const S::Sums& sums) {
    const int lane = lane_id_afresh(), tokens = uniform(tile.tokens);
    const uint32_t own_row =
        (lane / 16 * 8 + lane % 8) * kLineBytes + 16 * ((warp_ % 4 * 2 + lane / 8 % 2) ^ lane % 8);
    const float2* own_scales =
        reinterpret_cast<const float2*>(epilogue_.storage.epilogue_factors[warp_ / 4]) + lane % 4;
#pragma unroll
    for (int band = 0; band < S::kBands; ++band) {
      float column_scales[2], biases[2];
      if constexpr (!kIsBare) epilogue_.gather_row_factors(band, lane, column_scales, biases);
#pragma unroll
      for (int first = 0; first < S::kMaxWidth; first += kChunkTokens) {
        if (first >= tokens) break;
        const uint32_t chunk = open_chunk();
#pragma unroll
        for (int token = first; token < lesser(first + kChunkTokens, S::kMaxWidth); token += kStoredTokens) {
          if (token >= tokens) break;
          uint32_t pairs[4];
#pragma unroll
          for (int at = 0; at < 4; ++at) {
            const int group = token / 8 + at / 2, half = at % 2;
            float low = epilogue_.to_real(sums[band][group][2 * half]),
                  high = epilogue_.to_real(sums[band][group][2 * half + 1]);
            if constexpr (!kIsBare) {
              const float2 scales =
                  kScalesLast ? own_scales[4 * group] : float2{params_.alpha, params_.alpha};
              low = finish(low, scales.x, column_scales[half], biases[half]);
              high = finish(high, scales.y, column_scales[half], biases[half]);
            }
            pairs[at] = pack_pair<T>(low, high);
          }
          store_matrices_transposed(chunk + own_row + (token - first) * kLineBytes, pairs);
        }
        close_chunk(tile, chunk, first, (warp_ / 4 * S::kBands + band) * kBandColumns);
      }
    }
  }

  template <class T, bool kIsBare>
  __device__ __forceinline__ void stage_rows(const Tile& tile, const S::Sums& sums) {
    const int lane = lane_id_afresh(), first_token = warp_ / 4 * kChunkTokens;
    const uint32_t own_row = (warp_ % 4 * 16 + lane % 16) * kLineBytes + 16 * (lane / 16 ^ lane % 8);
    const float2* own_biases =
        reinterpret_cast<const float2*>(epilogue_.storage.epilogue_factors[warp_ / 4]) + lane % 4;
#pragma unroll
    for (int first = 0; first < S::kColumns; first += kBandColumns) {
      uint32_t pairs[kBandColumns / 16][4];
#pragma unroll
      for (int at = 0; at < kBandColumns / 4; ++at) {
        const int group = first / 8 + at / 2;
        const float* own = sums[first / kBlock][group % (kBlock / 8)] + at % 2 * 2;
        float low = own[0], high = own[1];
        if constexpr (!kIsBare) {
          low = finish(low, params_.alpha, 1.f, own_biases[4 * group].x);
          high = finish(high, params_.alpha, 1.f, own_biases[4 * group].y);
        }
        pairs[at / 4][at % 4] = pack_pair<T>(low, high);
      }
      const uint32_t chunk = open_chunk();
#pragma unroll
      for (int at = 0; at < kBandColumns / 16; ++at) store_matrices(chunk + (own_row ^ 32 * at), pairs[at]);
      close_chunk(tile, chunk, first_token, first);
    }
  }

  uint32_t chunks_done_ = 0;
};

}  // namespace kernrt::gemm
