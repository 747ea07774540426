// Stores a result of any type and alignment, with `c`, or from a cluster that has split the depth. The raw
// sums replace the stages, and a plain loop adds up the parts in order.
#pragma once

#include "kernels/common/cluster.cuh"
#include "kernels/gemm/hopper_epilogue.cuh"

namespace kernrt::gemm {

template <class S>
class Dumper {
 public:
  __device__ explicit Dumper(const Epilogue<S>& epilogue)
      : epilogue_(epilogue),
        params_(epilogue.arguments.params),
        config_(epilogue.arguments.config),
        warp_(epilogue.warp) {}

  __device__ __forceinline__ void store(const Tile& tile, const S::Sums& sums) const {
    epilogue_.sync_consumers();
    if constexpr (S::kTokensAreRows) {
      dump_rows(sums);
    } else {
      dump_transposed(tile, sums);
    }
    add_up_and_store(tile);
  }

 private:
  using Sum = S::Sum;
  static constexpr int kThreads = Epilogue<S>::kThreads;

  __device__ Sum* dumped_sums() const { return &shared_at<Sum>(epilogue_.storage.stages_address(config_)); }
  __device__ float* dumped_column_scales() const {
    return reinterpret_cast<float*>(dumped_sums() + config_.width * S::kDumpPitch);
  }
  __device__ float* dumped_biases() const { return dumped_column_scales() + S::kColumns; }
  __device__ float* dumped_token_scales() const { return dumped_biases() + S::kColumns; }

  __device__ __forceinline__ void dump_transposed(const Tile& tile, const S::Sums& sums) const {
    const int lane = lane_id_afresh(), tokens = uniform(tile.tokens);
    Sum* own = dumped_sums() + lane % 4 * 2 * S::kDumpPitch + epilogue_.first_column(0) + lane / 4;
#pragma unroll
    for (int group = 0; group < S::kMaxWidth / 8; ++group) {
      if (8 * group >= tokens) break;
#pragma unroll
      for (int at = 0; at < 4 * S::kBands; ++at)
        own[(8 * group + at % 2) * S::kDumpPitch + at / 4 * kBandColumns + at / 2 % 2 * 8] =
            sums[at / 4][group][at % 4];
    }
    if (warp_ < 4) epilogue_.write_shared_factors(dumped_token_scales());
    if (lane < 16 * S::kBands) {
      dumped_column_scales()[epilogue_.first_column(lane / 16) + lane % 16] = epilogue_.column_scale;
      dumped_biases()[epilogue_.first_column(lane / 16) + lane % 16] = epilogue_.bias();
    }
  }

  __device__ __forceinline__ void dump_rows(const S::Sums& sums) const {
    const int lane = lane_id_afresh(), thread = epilogue_.own_thread();
    if (warp_ < 4) epilogue_.write_shared_factors(dumped_biases());
    dumped_column_scales()[thread] = 1.f;
    if (thread < config_.width) dumped_token_scales()[thread] = params_.alpha;
    if (16 * warp_ >= config_.width) return;
    Sum* own = dumped_sums() + (16 * warp_ + lane / 4) * S::kDumpPitch + lane % 4 * 2;
#pragma unroll
    for (int at = 0; at < S::kColumns / 4; ++at) {
      const int group = at / 2, half = at % 2;
      const float* pair = sums[group / (kBlock / 8)][group % (kBlock / 8)] + 2 * half;
      *reinterpret_cast<float2*>(own + 8 * half * S::kDumpPitch + 8 * group) = {pair[0], pair[1]};
    }
  }

  // The other warps have exited or soon will, and a cluster's barrier does not wait for those.
  __device__ __forceinline__ void add_up_and_store(const Tile& tile) const {
    struct alignas(16) Quad {
      Sum sums[4];
    };
    constexpr int kRowQuads = S::kColumns / 4;
    config_.split > 1 ? sync_cluster() : epilogue_.sync_consumers();
    const int32_t share = ceil_div(tile.tokens * kRowQuads, config_.split);
    const int32_t end = lesser((epilogue_.role.part + 1) * share, tile.tokens * kRowQuads);
#pragma unroll 1
    for (int32_t at = epilogue_.role.part * share + epilogue_.own_thread(); at < end; at += kThreads) {
      const int32_t token = at / kRowQuads, column = at % kRowQuads * 4;
      const Quad* own = reinterpret_cast<const Quad*>(dumped_sums() + token * S::kDumpPitch + column);
      Quad parts[kMaxCluster];
#pragma unroll
      for (int part = 0; part < kMaxCluster; ++part) {
        if (part < config_.split) parts[part] = *in_cta(own, part * config_.pair + epilogue_.role.member);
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
      values[at] = finish(epilogue_.to_real(sums[at]), dumped_token_scales()[token],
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

  const Epilogue<S>& epilogue_;
  const Params& params_;
  const HopperConfig& config_;
  const int warp_;
};

}  // namespace kernrt::gemm
