// A consumer warpgroup's sums over the depth, a stage at a time.
//
// The weights are WGMMA's 64 rows and the tokens its columns, so the instruction is only as wide as a tile
// has tokens. A lane holds columns l / 4 and l / 4 + 8 of its warp's 16, and of each 8 tokens the two from 2
// * (l % 4). Every width adds a token's terms in the same order.
//
// Where TileShape::tokens_are_rows, the two trade places, and a band is a block of 128 columns.
#pragma once

#include "kernels/common/tensor_core.cuh"
#include "kernels/gemm/hopper_products.cuh"
#include "kernels/gemm/hopper_scales.cuh"

namespace kernrt::gemm {

template <class S>
class Mainloop {
 public:
  __device__ Mainloop(const HopperConfig& config, S& storage, const Role& role, int warp)
      : config_(config),
        storage_(storage),
        steps_(role.steps),
        warp_(warp),
        drained_(storage.drained, role.part * config.pair + lane_id(), lane_id() < config.pair),
        scales_(storage, own_scale_word(warp)) {}

  __device__ __forceinline__ void run(S::Sums& sums, int32_t tokens) {
    __builtin_assume(steps_ > 0);
    if constexpr (S::kTokensAreRows) {
      warp_ / 4 * kChunkTokens < tokens ? run_by_rows(sums) : pass_steps();
    } else {
      run_between<kLeastWidth, S::kMaxWidth>(sums, tokens);
    }
    if constexpr (S::kHasStepScales) scales_.end_tile();
  }

 private:
  static constexpr Kind kKind = S::kKind;
  static constexpr int kLeastWidth = fitting_width(1, kKind.coarse());
  static constexpr int kSlices = 4;  // WGMMAs to a line
  static constexpr int kBandBytes = kBandColumns * S::kWeightRowBytes;

  __device__ static int first_column(int warp) { return warp / 4 * S::kBands * kBandColumns + warp % 4 * 16; }

  __device__ static int own_scale_word(int warp) {
    if (S::kMethod == Method::kDequantised) return first_column(warp) + lane_id() / 4 * 2;
    return S::kTokensAreRows ? warp * 16 + lane_id() / 4 * 2 : lane_id() % 4 * 4;
  }

  template <int kLeast, int kMost>
  __device__ __forceinline__ void run_between(S::Sums& sums, int32_t tokens) {
    if constexpr (kLeast < kMost) {
      constexpr int kUpper = fitting_width((kLeast + kMost) / 2, kKind.coarse());
      constexpr int kMiddle = kUpper == kMost ? kLeast : kUpper;
      if (tokens <= kMiddle) return run_between<kLeast, kMiddle>(sums, tokens);
      run_between<fitting_width(kMiddle + 1, kKind.coarse()), kMost>(sums, tokens);
    } else if constexpr (S::kMethod == Method::kPlain) {
      run_plain<kMost>(sums);
    } else if constexpr (S::kMethod == Method::kDequantised) {
      config_.slots_per_step == 1 ? run_dequantised<kMost, 1>(sums)
                                  : run_dequantised<kMost, kScaleSlots>(sums);
    } else {
      run_promoted<kMost>(sums);
    }
  }

  // Waits for the next stage, and gives its address.
  __device__ __forceinline__ uint32_t open_stage() const {
    storage_.filled[turn_.stage].wait(turn_.parity);
    return storage_.stages_address(config_) + turn_.stage * config_.stage_bytes;
  }

  __device__ __forceinline__ void release(uint32_t stage) const {
    if constexpr (S::kMethod == Method::kDequantised) return storage_.drained[stage].arrive();
    drained_.arrive(stage);
  }

  // A transposed operand comes in boxes of 64 rows, whose lines are depths.
  __device__ static hopper::SharedMatrix matrix_at(uint32_t address) {
    return {address, 8 * kLineBytes, 64 * kLineBytes};
  }
  __device__ static uint32_t slice_offset(int slice, bool transposed) {
    return slice * (transposed ? 16 * kLineBytes : kLineBytes / kSlices);
  }

  // A warpgroup's share of a stage, as WGMMA's rows and its columns.
  struct Operands {
    hopper::SharedMatrix rows, columns;
  };

  __device__ __forceinline__ Operands open_operands() const {
    const uint32_t weights = open_stage(), tokens = weights + S::kWeightBytes;
    if constexpr (S::kTokensAreRows) return {matrix_at(tokens + warp_ / 4 * kBandBytes), matrix_at(weights)};
    return {matrix_at(weights + warp_ / 4 * S::kBands * kBandBytes), matrix_at(tokens)};
  }

  template <int kWidth, class Sum>
  __device__ __forceinline__ static void start_band(Sum& sum, const Operands& operands, int band, bool adds) {
    const uint32_t rows = S::kTokensAreRows ? 0 : band * kBandBytes,
                   columns = S::kTokensAreRows ? band * kBlock * kLineBytes : 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      start_product<kKind, kWidth>(sum, operands.rows.at(rows + slice_offset(slice, kKind.transposed_weight)),
                                   operands.columns.at(columns + slice_offset(slice, kKind.transposed_x)),
                                   adds || slice > 0);
    }
  }

  template <int kWidth>
  __device__ __forceinline__ static void pin_sums(S::Sums& sums) {
#pragma unroll
    for (auto& sum : sums) pin_first<kWidth>(sum);
  }

  template <int kWidth>
  __device__ __forceinline__ static void clear(S::Sums& sums) {
#pragma unroll
    for (auto& sum : sums) {
#pragma unroll
      for (int at = 0; at < kWidth / 2; ++at) sum[at / 4][at % 4] = 0.f;
    }
  }

  // Unless stages are released early, one step's products are always in flight behind the next.
  template <int kWidth>
  __device__ __forceinline__ void run_plain(S::Sums& sums) {
    uint32_t previous = 0;
    pin_sums<kWidth>(sums);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const Operands operands = open_operands();
      cute::warpgroup_arrive();
#pragma unroll
      for (int band = 0; band < S::kBands; ++band) start_band<kWidth>(sums[band], operands, band, step > 0);
      cute::warpgroup_commit_batch();
      const uint32_t opened = turn_.stage;
      turn_.advance(config_.stages);
      if (config_.releases_early) {
        cute::warpgroup_wait<0>();
        release(opened);
      } else {
        cute::warpgroup_wait<1>();
        if (step > 0) release(previous);
      }
      previous = opened;
    }
    cute::warpgroup_wait<0>();
    pin_sums<kWidth>(sums);
    if (!config_.releases_early) release(previous);
  }

  // The tensor cores keep too few bits for long FP8 sums. While one warpgroup adds, the other multiplies, and
  // all else that a step needs is done under a product.
  template <int kWidth>
  __device__ __forceinline__ void run_promoted(S::Sums& sums) {
    constexpr bool kScales = S::kMethod == Method::kBlocked;
    constexpr int kQuads = ceil_div(kWidth, 16);
    // That holds a stage for longer, which only pays where arithmetic is the bound.
    constexpr bool kOpensAhead = S::kBands * kWidth > 192;
    clear<kWidth>(sums);
    float part[kWidth / 8][4];
    Operands operands = open_operands();
#pragma unroll 1
    for (int step = 1; step <= steps_; ++step) {
      const uint32_t opened = turn_.stage;
#pragma unroll
      for (int band = 0; band < S::kBands; ++band) {
        const bool is_last = band == S::kBands - 1;
        hopper::pin(part);
        cute::warpgroup_arrive();
        start_band<kWidth>(part, operands, band, false);
        cute::warpgroup_commit_batch();
        float4 quads[kQuads];
        if constexpr (kScales) {
          const uint32_t own = scales_.open();
#pragma unroll
          for (int quad = 0; quad < kQuads; ++quad) quads[quad] = shared_at<float4>(own + 64 * quad);
          scales_.close(1);
        }
        if (is_last) turn_.advance(config_.stages);
        if (is_last && kOpensAhead && step < steps_) operands = open_operands();
        cute::warpgroup_wait<0>();
        hopper::pin(part);
        if (is_last) release(opened);
#pragma unroll
        for (int at = 0; at < kWidth / 2; ++at) {
          const float4 quad = kScales ? quads[at / 8] : float4{1.f, 1.f, 1.f, 1.f};
          const float scale = at / 4 % 2 ? (at % 2 ? quad.w : quad.z) : (at % 2 ? quad.y : quad.x);
          sums[band][at / 4][at % 4] = fmaf(part[at / 4][at % 4], scale, sums[band][at / 4][at % 4]);
        }
      }
      if (!kOpensAhead && step < steps_) operands = open_operands();
    }
  }

  // The same where tokens are rows. It takes a batch of scales at a time, to have few branches between
  // products.
  __device__ __forceinline__ void run_by_rows(S::Sums& sums) {
    clear<kBlock>(sums);
    float part[kBlock / 8][4];
    Operands operands = open_operands();
#pragma unroll 1
    for (int left = steps_; left > 0;) {
      uint32_t own;
#pragma unroll
      for (int slot = 0; slot < kScaleSlots; ++slot) {
        const uint32_t opened = turn_.stage;
        --left;
#pragma unroll
        for (int band = 0; band < S::kBands; ++band) {
          const bool is_last = band == S::kBands - 1;
          Operands next = operands;

          hopper::pin(part);
          cute::warpgroup_arrive();
          start_band<kBlock>(part, operands, band, false);
          cute::warpgroup_commit_batch();
          if (slot == 0 && band == 0) own = scales_.open_batch();
          const float2 scales = shared_at<float2>(own + 4 * (slot * S::kSlotWords + band * S::kMaxWidth));
          if (is_last) turn_.advance(config_.stages);
          if (is_last && left > 0) next = open_operands();
          cute::warpgroup_wait<0>();
          hopper::pin(part);
          if (is_last) release(opened);
#pragma unroll
          for (int at = 0; at < kBlock / 2; ++at) {
            float& sum = sums[band][at / 4][at % 4];
            sum = fmaf(part[at / 4][at % 4], at % 4 < 2 ? scales.x : scales.y, sum);
          }
          operands = next;
        }
        if (left == 0) break;
      }
      scales_.close_batch();
    }
  }

  // For a warpgroup whose rows have no tokens.
  __device__ __forceinline__ void pass_steps() {
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, turn_.advance(config_.stages)) {
      scales_.open();
      scales_.close(1);
      open_stage();
      release(turn_.stage);
    }
  }

  // A piece is half a step of one band. The next is dequantised while it multiplies. ptxas would serialise a
  // product from registers that is in flight at the loop's end.
  template <int kWidth, int kSlots>
  __device__ __forceinline__ void run_dequantised(S::Sums& sums) {
    using T = Float16<kKind.x>;
    constexpr int kPieces = 2 * S::kBands;
    const int lane = lane_id();
    // Rows of 64 bytes are swizzled in pairs. This is for a step's first half, and the second differs in one
    // bit.
    const uint32_t own_words =
        opaque((first_column(warp_) + lane % 16) * S::kWeightRowBytes + 16 * (lane / 16 ^ lane / 2 % 4));
    uint32_t weights[2][kSlices][4], stage, own_terms;
    auto dequantise = [&](int piece) __attribute__((always_inline)) {
      if (piece == 0) {
        own_terms = scales_.open();
        stage = open_stage();
      }
      const int half = piece / S::kBands, band = piece % S::kBands;
      uint32_t words[4];
      load_matrices(words, stage + band * kBandBytes + (own_words ^ 32 * half));
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const uint2 terms = shared_at<uint2>(
            own_terms + 4 * ((2 * half + run) % kSlots * S::kSlotWords + band * kBandColumns));
#pragma unroll
        for (int at = 0; at < 8; ++at) {
          weights[piece % 2][2 * run + at / 4][at % 4] =
              dequantize_pair<T>(words[2 * run + at % 2], at / 2, at % 2 ? terms.y : terms.x);
        }
      }
      hopper::pin(weights[piece % 2]);
    };
    clear<kWidth>(sums);
    dequantise(0);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const uint32_t opened = turn_.stage;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const int half = piece / S::kBands, band = piece % S::kBands;
        const hopper::SharedMatrix tokens =
            matrix_at(stage + S::kWeightBytes + half * config_.width * kLineBytes);
        pin_first<kWidth>(sums[band]);
        cute::warpgroup_arrive();
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          start_product<kKind, kWidth>(sums[band], weights[piece % 2][slice],
                                       tokens.at(slice_offset(slice, false)), true);
        }
        cute::warpgroup_commit_batch();
        if (piece + 1 < kPieces) {
          dequantise(piece + 1);
        } else {
          scales_.close(kSlots);
          turn_.advance(config_.stages);
          if (step + 1 < steps_) dequantise(0);
        }
        cute::warpgroup_wait<0>();
        pin_first<kWidth>(sums[band]);
      }
      release(opened);
    }
  }

  const HopperConfig& config_;
  S& storage_;
  const int32_t steps_, warp_;
  const hopper::RemoteBarriers drained_;  // a lane for each CTA that fills the stages
  ScaleReader<S> scales_;
  StageTurn turn_;
};

}  // namespace kernrt::gemm
