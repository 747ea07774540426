// From a tile's sums to `out`, in one of two ways that give the same bits.
//
// Staged: an aligned 16-bit result is transposed into shared memory a chunk at a time, and tensor copies
// store it under the next tile's products. Dumped: the raw sums replace the stages, and a plain loop adds up
// the cluster's parts in order, and takes any type, any alignment and `c`.
#pragma once

#include "kernels/common/cluster.cuh"
#include "kernels/common/tensor_core.cuh"
#include "kernels/gemm/elements.cuh"
#include "kernels/gemm/hopper_storage.cuh"

namespace kernrt::gemm {

template <class S>
class Epilogue {
 public:
  __device__ Epilogue(const Arguments& arguments, S& storage, const Role& role, int warp)
      : arguments_(arguments),
        params_(arguments.params),
        config_(arguments.config),
        storage_(storage),
        role_(role),
        warp_(warp) {}

  // Before the mainloop, which hides the loads.
  __device__ __forceinline__ void load_factors(const Tile& tile) {
    const int lane = lane_id_afresh();
#pragma unroll
    for (int at = 0; at < kOwnTokens; ++at) {
      const int32_t token = at * kWarpgroupSize + warp_ % 4 * kWarpSize + lane;
      token_scales_[at] = 1.f;
      if (kScalesLast && params_.x_scale && token < tile.tokens)
        token_scales_[at] = static_cast<const float*>(
            params_.x_scale.data)[params_.x_scale.offset(tile.batch, tile.first_token + token)];
    }
    const int32_t column = tile.first_column + first_column(lane / 16 % S::kBands) + lane % 16;
    column_scale_ = 1.f, bias_bits_ = 0;
    if (column >= params_.columns) return;
    if (kScalesLast && params_.weight_scale)
      column_scale_ = static_cast<const float*>(
          params_.weight_scale.data)[params_.weight_scale.offset(tile.matrix, column)];
    if (!params_.bias) return;
    // Converting it here would wait for it.
    const int64_t offset = params_.bias.offset(tile.matrix, column);
    if (params_.bias.element == Element::kFloat32)
      bias_bits_ = static_cast<const uint32_t*>(params_.bias.data)[offset];
    if (params_.bias.element != Element::kFloat32)
      bias_bits_ = static_cast<const uint16_t*>(params_.bias.data)[offset];
  }

  __device__ __forceinline__ void store(const Tile& tile, const S::Sums& sums) {
    if (config_.staged_chunks == 0) return dump(tile, sums), add_up_and_store(tile);
    if constexpr (kScalesLast) write_token_scales(storage_.token_scales[warp_ / 4]);
    if constexpr (is_16bit(S::kKind.x)) {
      const bool is_bare = !params_.bias && params_.alpha == 1.f;
      is_bare ? stage<Float16<S::kKind.x>, true>(tile, sums) : stage<Float16<S::kKind.x>, false>(tile, sums);
    } else {
      params_.out.element == Element::kFloat16 ? stage<Half, false>(tile, sums)
                                               : stage<BFloat16, false>(tile, sums);
    }
  }

  // For a tile with no matrix.
  __device__ __forceinline__ void fill(const Tile& tile) const {
    if (role_.part > 0) return;
    const Result<void*>& out = params_.out;
    const bool is_bad = tile.matrix == kBadMatrix;
    const uint32_t bits = !is_bad ? 0 : out.element == Element::kInt32 ? ~0u : 0x7fff7fff;
    const int run = config_.staged_chunks ? 8 : 1;  // staging promises whole runs of 16 bytes
#pragma unroll 1
    for (int32_t at = own_thread() * run; at < tile.tokens * S::kColumns; at += kThreads * run) {
      const int32_t column = tile.first_column + at % S::kColumns;
      if (column >= params_.columns) continue;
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

  // Shared memory must outlast the copies from it.
  __device__ __forceinline__ void drain() const { cute::tma_store_wait<0>(); }

 private:
  using Sum = S::Sum;
  static constexpr int kThreads = S::kConsumers * kWarpgroupSize;
  static constexpr bool kScalesLast = bits_of(S::kKind.x) == 8 && S::kMethod != Method::kBlocked;
  static constexpr int kOwnTokens = ceil_div(S::kMaxWidth, kWarpgroupSize);

  __device__ int own_thread() const { return warp_ * kWarpSize + lane_id_afresh(); }
  __device__ int first_column(int band) const {
    return (warp_ / 4 * S::kBands + band) * kBandColumns + warp_ % 4 * 16;
  }
  __device__ void sync_warpgroup() const { cutlass::arch::NamedBarrier::sync(kWarpgroupSize, warp_ / 4); }
  __device__ void sync_consumers() const { cutlass::arch::NamedBarrier::sync(kThreads, S::kConsumers); }

  __device__ static float to_real(Sum sum) {
    if constexpr (std::is_same_v<Sum, float>) return sum;
    return static_cast<float>(static_cast<int32_t>(sum));
  }

  __device__ float bias() const {
    if (params_.bias.element == Element::kFloat16) return to_float(Half{static_cast<uint16_t>(bias_bits_)});
    return __uint_as_float(params_.bias.element == Element::kFloat32 ? bias_bits_ : bias_bits_ << 16);
  }

  __device__ __forceinline__ void write_token_scales(float* scales) const {
#pragma unroll
    for (int at = 0; at < kOwnTokens; ++at) {
      const int32_t token = at * kWarpgroupSize + own_thread() % kWarpgroupSize;
      if (token < config_.width) scales[token] = params_.alpha * token_scales_[at];
    }
  }

  // Gives the address of a chunk that no copy reads any more.
  __device__ __forceinline__ uint32_t open_chunk() {
    if (config_.staged_chunks == 1) cute::tma_store_wait<0>();
    if (config_.staged_chunks == 2) cute::tma_store_wait<1>();
    cute::tma_store_wait<3>();
    sync_warpgroup();
    const uint32_t index = warp_ / 4 * config_.staged_chunks + (chunks_done_++ & (config_.staged_chunks - 1));
    return shared_address(&storage_) + S::kHeaderBytes + index * config_.chunk_bytes;
  }

  // Each warp has 16 of its tokens. Fewer are stored by hand, since a copy would overwrite the next group's.
  __device__ __forceinline__ void close_chunk(const Tile& tile, uint32_t chunk, int first_token,
                                              int band) const {
    hopper::fence_for_wgmma();
    sync_warpgroup();
    const int32_t skipped = warp_ % 4 * kStoredTokens, tokens = tile.tokens - first_token - skipped;
    const int32_t token = tile.first_token + first_token + skipped;
    const int32_t column = tile.first_column + (warp_ / 4 * S::kBands + band) * kBandColumns;
    const int lane = lane_id_afresh();
    if (tokens >= kStoredTokens) {
      if (lane == 0)
        hopper::store_box(arguments_.maps.out, {column, token, tile.batch}, chunk + skipped * kLineBytes);
    } else if (column + lane % 8 * 8 < params_.columns) {
#pragma unroll 1
      for (int row = lane / 8; row < tokens; row += 4) {
        uint16_t* target =
            static_cast<uint16_t*>(params_.out.data) + params_.out.offset(tile.batch, token + row, 0);
        *reinterpret_cast<uint4*>(target + column + lane % 8 * 8) =
            shared_at<uint4>(chunk + (skipped + row) * kLineBytes + 16 * (lane % 8 ^ row % 8));
      }
    }
    __syncwarp();
    cute::tma_store_arrive();
  }

  template <class T, bool kIsBare>
  __device__ __forceinline__ void stage(const Tile& tile, const S::Sums& sums) {
    const int lane = lane_id_afresh(), tokens = uniform(tile.tokens);
    const uint32_t own_row =
        (lane / 16 * 8 + lane % 8) * kLineBytes + 16 * ((warp_ % 4 * 2 + lane / 8 % 2) ^ lane % 8);
    const float2* own_scales = reinterpret_cast<const float2*>(storage_.token_scales[warp_ / 4]) + lane % 4;
#pragma unroll
    for (int band = 0; band < S::kBands; ++band) {
      float column_scales[2], biases[2];
#pragma unroll
      for (int half = 0; half < 2 && !kIsBare; ++half) {
        const int owner = 16 * band + 8 * half + lane / 4;
        column_scales[half] = kScalesLast ? __shfl_sync(kAllLanes, column_scale_, owner) : 1.f;
        biases[half] = __shfl_sync(kAllLanes, bias(), owner);
      }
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
            float low = to_real(sums[band][group][2 * half]), high = to_real(sums[band][group][2 * half + 1]);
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
        close_chunk(tile, chunk, first, band);
      }
    }
  }

  __device__ Sum* dumped_sums() const { return &shared_at<Sum>(storage_.stages_address(config_)); }
  __device__ float* dumped_column_scales() const {
    return reinterpret_cast<float*>(dumped_sums() + config_.width * S::kDumpPitch);
  }
  __device__ float* dumped_biases() const { return dumped_column_scales() + S::kColumns; }
  __device__ float* dumped_token_scales() const { return dumped_biases() + S::kColumns; }

  __device__ __forceinline__ void dump(const Tile& tile, const S::Sums& sums) const {
    const int lane = lane_id_afresh(), tokens = uniform(tile.tokens);
    Sum* own = dumped_sums() + lane % 4 * 2 * S::kDumpPitch + first_column(0) + lane / 4;
    sync_consumers();
#pragma unroll
    for (int group = 0; group < S::kMaxWidth / 8; ++group) {
      if (8 * group >= tokens) break;
#pragma unroll
      for (int at = 0; at < 4 * S::kBands; ++at)
        own[(8 * group + at % 2) * S::kDumpPitch + at / 4 * kBandColumns + at / 2 % 2 * 8] =
            sums[at / 4][group][at % 4];
    }
    if (warp_ < 4) write_token_scales(dumped_token_scales());
    if (lane < 16 * S::kBands) {
      dumped_column_scales()[first_column(lane / 16) + lane % 16] = column_scale_;
      dumped_biases()[first_column(lane / 16) + lane % 16] = bias();
    }
  }

  // The other warps have exited or soon will, and a cluster's barrier does not wait for those.
  __device__ __forceinline__ void add_up_and_store(const Tile& tile) const {
    struct alignas(16) Quad {
      Sum sums[4];
    };
    constexpr int kRowQuads = S::kColumns / 4;
    config_.split > 1 ? sync_cluster() : sync_consumers();
    const int32_t share = ceil_div(tile.tokens * kRowQuads, config_.split);
    const int32_t end = lesser((role_.part + 1) * share, tile.tokens * kRowQuads);
#pragma unroll 1
    for (int32_t at = role_.part * share + own_thread(); at < end; at += kThreads) {
      const int32_t token = at / kRowQuads, column = at % kRowQuads * 4;
      const Quad* own = reinterpret_cast<const Quad*>(dumped_sums() + token * S::kDumpPitch + column);
      Quad parts[kMaxCluster];
#pragma unroll
      for (int part = 0; part < kMaxCluster; ++part) {
        if (part < config_.split) parts[part] = *in_cta(own, part * config_.pair + role_.member);
      }
#pragma unroll
      for (int term = 4; term < 4 * kMaxCluster; ++term) {
        if (term / 4 < config_.split) parts[0].sums[term % 4] += parts[term / 4].sums[term % 4];
      }
      store_quad(tile, token, column, parts[0].sums);
    }
    if (config_.split > 1) sync_cluster_after_reads();
  }

  __device__ __forceinline__ void store_quad(const Tile& tile, int32_t token, int32_t column,
                                             const Sum (&sums)[4]) const {
    const Result<void*>& out = params_.out;
    const int32_t out_token = tile.first_token + token, out_column = tile.first_column + column;
    const int32_t count = params_.columns - out_column;
    const int64_t offset = out.offset(tile.batch, out_token, 0) + out_column;
    float values[4];
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      values[at] = finish(to_real(sums[at]), dumped_token_scales()[token],
                          dumped_column_scales()[column + at], dumped_biases()[column + at]);
    }
    if (params_.c.data) {
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        if (at < count)
          values[at] = add_scaled_c(params_, tile.batch, out_token, out_column + at, values[at]);
      }
    }
    if (is_16bit(out.element)) {
      const uint2 pairs =
          out.element == Element::kFloat16
              ? uint2{pack_pair<Half>(values[0], values[1]), pack_pair<Half>(values[2], values[3])}
              : uint2{pack_pair<BFloat16>(values[0], values[1]), pack_pair<BFloat16>(values[2], values[3])};
      return store_four(static_cast<uint16_t*>(out.data) + offset, pairs, count);
    }
    uint4 words;
    memcpy(&words, values, sizeof words);
    if (std::is_integral_v<Sum> && out.element == Element::kInt32) memcpy(&words, sums, sizeof words);
    store_four(static_cast<uint32_t*>(out.data) + offset, words, count);
  }

  // The first `count` of them.
  template <class T, class Four>
  __device__ __forceinline__ static void store_four(T* target, const Four& four, int32_t count) {
    if (count >= 4 && reinterpret_cast<uintptr_t>(target) % sizeof four == 0) {
      *reinterpret_cast<Four*>(target) = four;
      return;
    }
    T elements[4];
    memcpy(elements, &four, sizeof four);
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      if (at < count) target[at] = elements[at];
    }
  }

  const Arguments& arguments_;
  const Params& params_;
  const HopperConfig& config_;
  S& storage_;
  const Role& role_;
  const int warp_;
  uint32_t chunks_done_ = 0;
  // A lane has a column of its warp's, by band, and a warpgroup has all tokens.
  float token_scales_[kOwnTokens], column_scale_;
  uint32_t bias_bits_;
};

}  // namespace kernrt::gemm
