// What the roles of a Hopper CTA share: the kernel's types, its arguments and its shared memory.
#pragma once

#include "kernels/common/async_copy.cuh"
#include "kernels/common/cluster.cuh"
#include "kernels/common/hopper.cuh"
#include "kernels/gemm/gated.h"
#include "kernels/gemm/hopper_config.h"
#include "kernels/quantize/params.h"

namespace kernrt::gemm {

using hopper::kWarpgroupSize;

inline constexpr int kScaleWarps = 3;

// Everything but the tile that a kernel's instructions depend on.
struct Kind {
  Element x, weight;
  Method method;
  bool transposed_x = false, transposed_weight = false;
  bool gated = false;

  KERNRT_HD constexpr bool coarse() const { return is_coarse(x, weight, transposed_x); }
  bool operator==(const Kind&) const = default;
};

// Each is (line, row, matrix). One that broadcasts has a single matrix. With a gate the weights' rows are
// three axes: within a run, gates or ups, and the runs.
struct TensorMaps {
  CUtensorMap x, x_tail, weight, weight_tail, out;
};

struct Arguments {
  TensorMaps maps;
  Params params;
  HopperConfig config;
  Gate gate;  // if config.gated; then `params` are those of with_gate_out
  quantize::Range gate_range;
};

// One side's place in the ring of stages, whose number is known only at run time.
struct StageTurn {
  uint32_t stage = 0, parity = 0;

  __device__ void advance(uint32_t stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// In place of a tile's tokens.
inline constexpr int32_t kNoMoreTiles = -1;

template <Kind kKernelKind, TileClass kTile>
struct Storage {
  static constexpr Kind kKind = kKernelKind;
  static constexpr Method kMethod = kKind.method;
  static constexpr TileShape kShape = shape_of(kTile, kMethod);
  static constexpr int kConsumers = kShape.consumers, kBands = kShape.bands, kColumns = kShape.columns();
  static constexpr int kMaxWidth = kShape.max_width, kCtasPerSm = kShape.ctas_per_sm;
  static constexpr int kWeightRowBytes = kShape.weight_row_bytes(), kWeightBytes = kShape.weight_bytes();
  static constexpr int kTokenLines = kShape.token_lines(), kScaleBlocks = kShape.scale_blocks();
  static constexpr int kSlotWords = kShape.slot_words(), kDumpPitch = kShape.dump_pitch();
  static constexpr int kHeaderBytes = kShape.header_bytes();
  static constexpr bool kHasStepScales = has_step_scales(kMethod), kTokensAreRows = kShape.tokens_are_rows();
  static constexpr int kEpilogueFactors = kShape.epilogue_factors();
  static constexpr int kChunkLineBytes = staging_of(kMethod, kKind.gated).line_bytes;
  static constexpr int kColumnsPerWord = staging_of(kMethod, kKind.gated).columns_per_word;

  static constexpr int kConsumerWarps = 4 * kConsumers;
  // Several consumers need the producers' registers, and only a whole warpgroup can give those up.
  static constexpr bool kTradesRegisters = kConsumers > 1;
  static constexpr int kProducerRegisters = kCtasPerSm == 1 && kConsumers == 2 ? 40
                                            : kHasStepScales                   ? 48
                                                                               : 32;
  static constexpr int kLaunchRegisters = 512 / (kCtasPerSm * (kConsumers + 1)) / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kConsumers + 1) - kProducerRegisters) / kConsumers;
  static constexpr int kProducerWarps = kHasStepScales || kTradesRegisters ? 1 + kScaleWarps : 1;
  static constexpr int kThreads = (kConsumerWarps + kProducerWarps) * kWarpSize;

  static constexpr int kTileSlots = 4;
  using TileTurn = hopper::Turn<kTileSlots>;
  using ScaleTurn = hopper::Turn<2>;
  using Sum = std::conditional_t<kKind.x == Element::kInt8, uint32_t, float>;
  using Sums = Sum[kBands][kMaxWidth / 8][4];

  hopper::Barrier filled[kMaxStages], drained[kMaxStages];
  hopper::Ring<kTileSlots> tile_ring;
  hopper::Ring<2> scale_ring;
  Tile tiles[kTileSlots];
  alignas(16) float epilogue_factors[kConsumers][kEpilogueFactors];
  alignas(16) uint32_t step_scales[2][kScaleSlots][kHasStepScales ? kSlotWords : 1];

  // The first four warps call it. A warp sets up one barrier at a time, however many lanes ask.
  __device__ __forceinline__ void init(const Arguments& arguments, int warp) {
    static_assert(sizeof(Storage) <= kHeaderBytes);
    if (!cute::elect_one_sync()) return;
    if (warp == 3) {
      cute::prefetch_tma_descriptor(&arguments.maps.weight);
      cute::prefetch_tma_descriptor(&arguments.maps.x);
      if (arguments.config.token_tail) cute::prefetch_tma_descriptor(&arguments.maps.x_tail);
      if (arguments.config.weight_tail) cute::prefetch_tma_descriptor(&arguments.maps.weight_tail);
      if (arguments.config.staged_chunks) cute::prefetch_tma_descriptor(&arguments.maps.out);
      return;
    }
    if (warp == 0) {
#pragma unroll
      for (hopper::Barrier& barrier : filled) barrier.init(1);
    } else if (warp == 1) {
      const int arrivals =
          kConsumerWarps * (kMethod == Method::kDequantised ? kWarpSize : arguments.config.pair);
#pragma unroll
      for (hopper::Barrier& barrier : drained) barrier.init(arrivals);
    } else {
      tile_ring.init(1, kConsumerWarps + (kHasStepScales ? kScaleWarps : 0));
      if (kHasStepScales) scale_ring.init(kScaleWarps * kWarpSize, kConsumerWarps);
    }
    cutlass::arch::fence_barrier_init();
    hopper::fence_for_wgmma();
  }

  // Every warp calls it before it uses a barrier, once it has done what it can without.
  __device__ __forceinline__ static void wait_for_init(const HopperConfig& config) {
    cutlass::arch::NamedBarrier::sync(kThreads, kConsumers + 1);
    if (config.pair > 1) sync_cluster_after_reads();
  }

  // The row of the weights, and of their factors, that a column of a tile is.
  __device__ __forceinline__ static int32_t row_of(const Arguments& arguments, int32_t column) {
    if constexpr (!kKind.gated) return column;
    return gated_row(column, gate_run(kMethod), arguments.params.columns, arguments.gate.input.interleaved);
  }

  __device__ uint32_t stages_address(const HopperConfig& config) const {
    return shared_address(this) + config.stages_offset;
  }

  // Calls `body(tile)` for each tile that the loader announces. Whole warps call it.
  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) {
    for (TileTurn turn;; turn = turn.next()) {
      tile_ring.wait_filled(turn);
      const Tile& tile = tiles[turn.stage()];
      if (uniform(tile.tokens) == kNoMoreTiles) return;
      body(tile);
      tile_ring.mark_drained_by_lanes(turn);
    }
  }
};

// Within 16 of WGMMA's rows, or of its columns, the order in which a lane finds its own side by side.
KERNRT_HD constexpr int row_slot_index(int row) { return (row & ~15) | (row & 7) << 1 | (row & 8) >> 3; }
KERNRT_HD constexpr int column_slot_index(int column) {
  return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2;
}

template <Element kElement>
using Float16 = std::conditional_t<kElement == Element::kFloat16, Half, BFloat16>;

}  // namespace kernrt::gemm
