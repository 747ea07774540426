// A consumer warpgroup's sums over the depth, a stage at a time.
//
// The weights are WGMMA's 64 rows and the tokens its columns, so the instruction is only as wide as a tile
// has tokens. A lane holds columns l / 4 and l / 4 + 8 of its warp's 16, and of each 8 tokens the two from 2
// * (l % 4). Every width adds a token's terms in the same order.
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
        first_of_pair_(role.part * config.pair),
        warp_(warp) {}

  __device__ __forceinline__ void run(S::Sums& sums, int32_t tokens) {
    __builtin_assume(steps_ > 0);
    run_between<kLeastWidth, S::kMaxWidth>(sums, tokens);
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
    storage_.drained[stage].arrive(first_of_pair_ + lane_id(), lane_id() < config_.pair);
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
    const hopper::SharedMatrix weights = matrix_at(stage + warp_ / 4 * S::kBands * kBandBytes);
    const hopper::SharedMatrix tokens = matrix_at(stage + S::kWeightBytes);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      start_product<kKind, kWidth>(
          sum, weights.at(band * kBandBytes + slice_offset(slice, kKind.transposed_weight)),
          tokens.at(slice_offset(slice, kKind.transposed_x)), adds || slice > 0);
    }
  }

  template <int kWidth>
  __device__ __forceinline__ static void pin_sums(S::Sums& sums) {
#pragma unroll
    for (auto& sum : sums) pin_first<kWidth>(sum);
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

  // The tensor cores keep too few bits for long FP8 sums. While one warpgroup adds, the other multiplies.
  template <int kWidth>
  __device__ __forceinline__ void run_promoted(S::Sums& sums) {
    constexpr bool kScales = S::kMethod == Method::kBlocked;
    constexpr int kQuads = ceil_div(kWidth, 16);
    constexpr int kHeldQuads = lesser(kQuads, S::kBands == 1 ? 8 : 1);  // that the registers have room for
#pragma unroll
    for (int at = 0; at < S::kBands * kWidth / 2; ++at)
      sums[at % S::kBands][at / S::kBands / 4][at / S::kBands % 4] = 0.f;
    float part[kWidth / 8][4];
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const uint32_t stage = open_stage();
      const float4* step_scales = nullptr;
      float4 held[kHeldQuads];
#pragma unroll
      for (int band = 0; band < S::kBands; ++band) {
        hopper::pin(part);
        cute::warpgroup_arrive();
        start_band<kWidth>(part, stage, band, false);
        cute::warpgroup_commit_batch();
        if (kScales && band == 0) {
          const int block = S::kScaleBlocks > 1 ? warp_ / 4 : 0;
          step_scales =
              reinterpret_cast<const float4*>(open_scales(step) + block * S::kMaxWidth) + lane_id() % 4;
#pragma unroll
          for (int quad = 0; quad < kHeldQuads; ++quad) held[quad] = step_scales[4 * quad];
        }
        cute::warpgroup_wait<0>();
        hopper::pin(part);
        if (band == S::kBands - 1) release(turn_.stage);
#pragma unroll
        for (int group = 0; group < kWidth / 8; ++group) {
          float4 quad{1.f, 1.f, 1.f, 1.f};
          if (kScales) quad = group / 2 < kHeldQuads ? held[group / 2] : step_scales[4 * (group / 2)];
          const float scales[] = {group % 2 ? quad.z : quad.x, group % 2 ? quad.w : quad.y};
#pragma unroll
          for (int at = 0; at < 4; ++at)
            sums[band][group][at] = fmaf(part[group][at], scales[at % 2], sums[band][group][at]);
        }
      }
      if (kScales) close_scales(step + 1, step + 1 == steps_);
      turn_.advance(config_.stages);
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
  const int32_t steps_, first_of_pair_, warp_;
  StageTurn turn_;
  S::ScaleTurn scale_turn_;
};

}  // namespace kernrt::gemm
