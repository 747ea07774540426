// What the roles of a Hopper CTA share: its arguments and its shared memory.
#pragma once

#include "kernels/common/async_copy.cuh"
#include "kernels/common/hopper.cuh"
#include "kernels/mla/endings.cuh"

namespace kernrt::mla {

using hopper::kWarpgroupSize;

inline constexpr int kStages = 3;
inline constexpr int kScoreWarps = 4, kValueWarps = 8;
inline constexpr int kHopperThreads = (kScoreWarps + kValueWarps) * kWarpSize;

// A stage is 64 rows, of queries or of keys, in groups of 8. A group is nine chunks of 64 channels, with rows
// of 128 swizzled bytes. The last chunk has the rope channels, until the block's weights replace them.
inline constexpr int kGroupRows = 8, kChunkChannels = 64, kLineBytes = 128;
inline constexpr int kChunkBytes = kGroupRows * kLineBytes, kLatentChunks = kLatentDim / kChunkChannels;
inline constexpr int kRopeOffset = kLatentChunks * kChunkBytes, kGroupBytes = kRopeOffset + kChunkBytes;
inline constexpr int kStageBytes = kBlockKeys / kGroupRows * kGroupBytes;
static_assert(kHopperSlabRows == kBlockKeys && kValueWarps * kGroupRows == kBlockKeys);

// FP8 lands in the upper half of its group: the rope channels, and then pairs of chunks.
inline constexpr int kNarrowRopeOffset = kGroupBytes / 2,
                     kNarrowLatentOffset = kNarrowRopeOffset + kChunkBytes / 2;

// Each is (channel, slot, line of 128 bytes, page). For queries a head is a slot, and a token a page.
struct RowMaps {
  CUtensorMap latent, rope;
};

struct HopperArguments {
  RowMaps queries, keys;  // a box is a group
  Launch launch;
  bool maps_queries, maps_keys;
  bool streams;        // no other worker reads an item's keys
  bool paired;         // the two slabs form a cluster, and each multicasts half of the boxes
  int32_t early_keys;  // of the first item, that are prefetched while the predecessor runs
};

// What the loop of the value warps is compiled for.
enum class Keys {
  kBoxed,     // mostly by tensor copy
  kGathered,  // by cp.async alone
  kFp8,
};

using StageTurn = hopper::Turn<kStages>;

struct Storage {
  char stages[kStages][kStageBytes];
  char q_pe[kHopperSlabRows * kLineBytes];
  // Every stage goes from the value warps, which load it, to the score warps, and back.
  hopper::Barrier landed[kStages];  // for FP8, which is then still to be widened
  hopper::Barrier filled[kStages], weighed[kStages], drained[kStages];
  hopper::Barrier ended[2];
  // An item takes at least two stages, so at most three are under way, and two are ending.
  WorkItem items[4];
  RowEnding endings[2][kHopperSlabRows];
  float2 decays[kStages][kHopperSlabRows / 2];  // for a lane's two rows

  __device__ uint32_t address_of(StageTurn turn) const {
    return shared_address(stages) + turn.stage() * kStageBytes;
  }
};

__device__ __forceinline__ hopper::SharedMatrix matrix_at(uint32_t address) {
  return {address, kGroupBytes, kChunkBytes};
}

// This lane's row for ldmatrix and stmatrix, in the first 16 channels of a stage. A warp has two groups.
__device__ __forceinline__ uint32_t matrix_row(int warp) {
  const int lane = lane_id_afresh();
  return (2 * warp + lane / 8 % 2) * kGroupBytes + lane % 8 * kLineBytes + 16 * (lane / 16 ^ lane % 8);
}

// Even an item with no keys has one.
__device__ __forceinline__ int32_t blocks_of(const WorkItem& item) {
  return greater(1, (item.key_end - item.key_begin + kBlockKeys - 1) >> 6);
}

__device__ __forceinline__ int32_t own_worker(const Launch& launch) {
  return blockIdx.x >> (launch.slabs.value() - 1);
}

__device__ __forceinline__ int32_t own_slab(const Launch& launch) {
  return blockIdx.x & (launch.slabs.value() - 1);
}

}  // namespace kernrt::mla
