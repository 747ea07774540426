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
#include "kernels/gemm/int4.cuh"

namespace kernrt::gemm {

template <class S>
class Mainloop {
 public:
  __device__ Mainloop(const HopperConfig& config, S& storage, const Role& role, int warp)
      : config_(config),
        storage_(storage),
        steps_(role.steps),
        warp_(warp),
        drained_(storage.drained, role.part * config.pair + lane_id(), lane_id() < config.pair) {}

  __device__ __forceinline__ void run(S::Sums& sums, int32_t tokens) {
    __builtin_assume(steps_ > 0);
    if constexpr (S::kTokensAreRows) {
      warp_ / 4 * kChunkTokens < tokens ? run_promoted<kBlock>(sums) : pass_steps();
    } else {
      run_between<kLeastWidth, S::kMaxWidth>(sums, tokens);
    }
  }

 private:
  static constexpr Kind kKind = S::kKind;
  static constexpr int kLeastWidth = fitting_width(1, kKind.coarse());
  static constexpr int kSlices = 4;  // WGMMAs to a line
  static constexpr int kBandBytes = kBandColumns * S::kWeightRowBytes;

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
      run_dequantised<kMost>(sums);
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

  template <int kWidth, class Sum>
  __device__ __forceinline__ void start_band(Sum& sum, uint32_t stage, int band, bool adds) const {
    constexpr bool kSwaps = S::kTokensAreRows;
    const uint32_t own_rows = warp_ / 4 * (kSwaps ? 1 : S::kBands) * kBandBytes;
    const hopper::SharedMatrix weights = matrix_at(stage + (kSwaps ? 0 : own_rows));
    const hopper::SharedMatrix tokens = matrix_at(stage + S::kWeightBytes + (kSwaps ? own_rows : 0));
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const uint64_t of_weights =
          weights.at(band * (kSwaps ? 2 : 1) * kBandBytes + slice_offset(slice, kKind.transposed_weight));
      const uint64_t of_tokens = tokens.at(slice_offset(slice, kKind.transposed_x));
      start_product<kKind, kWidth>(sum, kSwaps ? of_tokens : of_weights, kSwaps ? of_weights : of_tokens,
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

  // One step's products are always in flight behind the next.
  template <int kWidth>
  __device__ __forceinline__ void run_plain(S::Sums& sums) {
    uint32_t previous = 0;
    pin_sums<kWidth>(sums);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const uint32_t stage = open_stage();
      cute::warpgroup_arrive();
#pragma unroll
      for (int band = 0; band < S::kBands; ++band) start_band<kWidth>(sums[band], stage, band, step > 0);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0) release(previous);
      previous = turn_.stage;
      turn_.advance(config_.stages);
    }
    cute::warpgroup_wait<0>();
    pin_sums<kWidth>(sums);
    release(previous);
  }

  // Gives the first of a step's slots.
  __device__ __forceinline__ const uint32_t* open_scales(uint32_t slot) const {
    if (slot % kScaleSlots == 0) storage_.scale_ring.wait_filled(scale_turn_);
    return storage_.step_scales[scale_turn_.stage()][slot % kScaleSlots];
  }

  __device__ __forceinline__ void close_scales(uint32_t next_slot, bool is_last) {
    if (next_slot % kScaleSlots != 0 && !is_last) return;
    storage_.scale_ring.mark_drained_by_lanes(scale_turn_);
    scale_turn_ = scale_turn_.next();
  }

  // A lane's scales of one band and step.
  template <int kWidth>
  struct StepScales {
    static constexpr int kQuads = S::kTokensAreRows ? 1 : ceil_div(kWidth, 16);
    float4 quads[kQuads];

    __device__ __forceinline__ void load(const uint32_t* own, int band) {
      if constexpr (S::kTokensAreRows) {
        reinterpret_cast<float2&>(quads[0]) = *reinterpret_cast<const float2*>(own + band * S::kMaxWidth);
      } else {
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad)
          quads[quad] = reinterpret_cast<const float4*>(own)[4 * quad];
      }
    }

    __device__ __forceinline__ float of_sum(int at) const {
      if constexpr (S::kTokensAreRows) return at % 4 < 2 ? quads[0].x : quads[0].y;
      const float4& quad = quads[at / 8 % kQuads];
      return at / 4 % 2 ? (at % 2 ? quad.w : quad.z) : (at % 2 ? quad.y : quad.x);
    }
  };

  // The tensor cores keep too few bits for long FP8 sums. While one warpgroup adds, the other multiplies, and
  // all else that a step needs is done under a product.
  template <int kWidth>
  __device__ __forceinline__ void run_promoted(S::Sums& sums) {
    constexpr bool kScales = S::kMethod == Method::kBlocked;
    const int own_scale = S::kTokensAreRows ? warp_ * 16 + lane_id() / 4 * 2 : lane_id() % 4 * 4;
    clear<kWidth>(sums);
    float part[kWidth / 8][4];
    uint32_t stage = open_stage();
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const uint32_t opened = turn_.stage;
      const uint32_t* own_scales;
#pragma unroll
      for (int band = 0; band < S::kBands; ++band) {
        const bool is_last = band == S::kBands - 1;
        hopper::pin(part);
        cute::warpgroup_arrive();
        start_band<kWidth>(part, stage, band, false);
        cute::warpgroup_commit_batch();
        StepScales<kWidth> scales;
        if constexpr (kScales) {
          if (band == 0) own_scales = open_scales(step) + own_scale;
          scales.load(own_scales, band);
          if (is_last) close_scales(step + 1, step + 1 == steps_);
        }
        if (is_last) turn_.advance(config_.stages);
        if (is_last && step + 1 < steps_) stage = open_stage();
        cute::warpgroup_wait<0>();
        hopper::pin(part);
        if (is_last) release(opened);
#pragma unroll
        for (int at = 0; at < kWidth / 2; ++at) {
          float& sum = sums[band][at / 4][at % 4];
          sum = fmaf(part[at / 4][at % 4], kScales ? scales.of_sum(at) : 1.f, sum);
        }
      }
    }
  }

  // For a warpgroup whose rows have no tokens.
  __device__ __forceinline__ void pass_steps() {
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, turn_.advance(config_.stages)) {
      open_scales(step);
      close_scales(step + 1, step + 1 == steps_);
      open_stage();
      release(turn_.stage);
    }
  }

  // A piece is half a step of one band. The next is dequantised while it multiplies. ptxas would serialise a
  // product from registers that is in flight at the loop's end.
  template <int kWidth>
  __device__ __forceinline__ void run_dequantised(S::Sums& sums) {
    using T = Float16<kKind.x>;
    constexpr int kPieces = 2 * S::kBands;
    const int lane = lane_id(), first_column = warp_ / 4 * S::kBands * kBandColumns + warp_ % 4 * 16;
    // Rows of 64 bytes are swizzled in pairs. This is for a step's first half, and the second differs in one
    // bit.
    const uint32_t own_words =
        (first_column + lane % 16) * S::kWeightRowBytes + 16 * (lane / 16 ^ lane / 2 % 4);
    const uint32_t run_stride = config_.slots_per_step > 1 ? S::kSlotWords : 0;
    uint32_t weights[2][kSlices][4], stage;
    const uint32_t* step_terms;
    auto dequantise = [&](int step, int piece) __attribute__((always_inline)) {
      if (piece == 0) {
        step_terms = open_scales(step * config_.slots_per_step) + first_column + lane / 4 * 2;
        stage = open_stage();
      }
      const int half = piece / S::kBands, band = piece % S::kBands;
      uint32_t words[4];
      load_matrices(words, stage + band * kBandBytes + (own_words ^ 32 * half));
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const uint2 terms =
            *reinterpret_cast<const uint2*>(step_terms + (2 * half + run) * run_stride + band * kBandColumns);
#pragma unroll
        for (int at = 0; at < 8; ++at) {
          weights[piece % 2][2 * run + at / 4][at % 4] =
              dequantize_pair<T>(words[2 * run + at % 2], at / 2, at % 2 ? terms.y : terms.x);
        }
      }
      hopper::pin(weights[piece % 2]);
    };
    dequantise(0, 0);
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
                                       tokens.at(slice_offset(slice, false)),
                                       step > 0 || half > 0 || slice > 0);
        }
        cute::warpgroup_commit_batch();
        if (piece + 1 < kPieces) {
          dequantise(step, piece + 1);
        } else {
          close_scales((step + 1) * config_.slots_per_step, step + 1 == steps_);
          turn_.advance(config_.stages);
          if (step + 1 < steps_) dequantise(step + 1, 0);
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
  StageTurn turn_;
  S::ScaleTurn scale_turn_;
};

}  // namespace kernrt::gemm
