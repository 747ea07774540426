// The shared memory of the Hopper kernels.
#pragma once

#include "kernels/attention/tensor_maps.cuh"
#include "kernels/attention/tiles.cuh"
#include "kernels/common/hopper.cuh"

namespace kernrt::attention {

inline constexpr int kProducerWarps = 4, kConsumers = 2, kConsumerWarps = kLongRows / 16;

// A consumer's rows of Q lie as one tile for each 128 bytes of them.
using Line = Tile<64>;
inline constexpr int kQueryLineBytes = kConsumerRows * Line::kRowBytes;

template <class Head>
inline constexpr int kHopperStages = Head::kDim > 128                 ? (Head::kFp8 ? 3 : 2)
                                     : Head::kDim == 64 || Head::kFp8 ? 4
                                                                      : 3;

// The item that the consumers write out, the one that they work on, and two that the loader may have opened.
inline constexpr int kHopperItemSlots = 4;

// A level is an exponent of 2, in the steps of an e4m3 byte.
inline constexpr float kLevelsInOctave = 8;

// Of the greatest scores in a lane's two rows: in the last step, and in any.
struct alignas(16) Levels {
  float last[2], highest[2];
};

// What only products in FP8 need.
template <class Head>
struct Fp8Parts {};

template <class Head>
  requires Head::kFp8
struct Fp8Parts<Head> {
  using TransposedTile = Tile<kFp8Keys / 2>;
  static constexpr int kTransposedRows = Head::kDimV + 8;  // the last are ones

  static constexpr int kTransposedStages = kHopperStages<Head>;
  using TransposedTurn = hopper::Turn<kTransposedStages>;

  alignas(1024) char transposed[kTransposedStages][kTransposedRows * TransposedTile::kRowBytes];
  hopper::Ring<kTransposedStages> transposed_ring;
  float2 row_scales[kHopperItemSlots][kConsumerWarps][8];  // they arrive with Q
  // Each lane's own, for which its registers have no room.
  Levels levels[kConsumerWarps][kWarpSize];
  float2 exact_masses[kConsumerWarps][kWarpSize];

  // The whole CTA calls it.
  __device__ void fill_ones() {
    constexpr int kWords = 8 * TransposedTile::kRowBytes / 4;
    for (int at = threadIdx.x; at < kTransposedStages * kWords; at += blockDim.x)
      reinterpret_cast<uint32_t*>(transposed[at / kWords] +
                                  Head::kDimV * TransposedTile::kRowBytes)[at % kWords] = 0x38383838;
    hopper::fence_for_wgmma();
  }
};

template <class Head_>
struct HopperStorage : Fp8Parts<Head_> {
  using Head = Head_;
  // The options need the registers of half of the widest block.
  static constexpr int kKeys =
      Head::kFp8 ? kFp8Keys : hopper_keys(Head::kDim) / (Head::kGeneral && Head::kDim == 64 ? 2 : 1);
  // For K, and as many for V. The producer warps that remain transpose V.
  static constexpr int kLoaderWarps = Head::kFp8 ? 1 : 2,
                       kTransposerWarps = kProducerWarps - 2 * kLoaderWarps;
  static constexpr int kStages = kHopperStages<Head>;
  // Then the next item's Q arrives during this one. The options need those registers too.
  static constexpr bool kQueriesInRegisters = Head::kDim <= (Head::kGeneral ? 64 : 128) && !Head::kFp8;
  static constexpr int kQBytes = kConsumerRows * Head::KeyTile::kRowBytes;
  static constexpr int kKBytes = kKeys * Head::KeyTile::kRowBytes,
                       kVBytes = kKeys * Head::ValueTile::kRowBytes;
  static constexpr int kItemSlots = kHopperItemSlots;

  static constexpr int kQStages = Head::kFp8 && Head::kDim <= 128 ? 2 : 1,
                       kVStages = Head::kFp8 ? kStages - 1 : kStages;

  using QTurn = hopper::Turn<kQStages>;
  using KTurn = hopper::Turn<kStages>;
  using VTurn = hopper::Turn<kVStages>;

  alignas(1024) char q[kConsumers][kQStages][kQBytes];
  alignas(1024) char k[kStages][kKBytes];
  alignas(1024) char v[kVStages][kVBytes];
  hopper::Ring<kQStages> q_rings[kConsumers];
  hopper::Ring<kStages> k_ring;
  hopper::Ring<kVStages> v_ring;
  WorkItem items[kItemSlots][kConsumers];         // each arrives with its Q
  KeyRange unmasked[kItemSlots][kConsumerWarps];  // as do these
  // Of the item that has ended. Here, to spare the next item's first step their registers.
  float2 factors[kConsumerWarps][8];
  RowTotal segment_totals[kConsumerWarps][16];

  // Decodes that come here leave the second consumer no rows, and are faster without it.
  __device__ static int consumers(const RunParams& params) {
    return Head::kGeneral && !Head::kFp8 && params.shape.max_request_rows() <= kConsumerRows ? 1 : kConsumers;
  }
};

}  // namespace kernrt::attention
