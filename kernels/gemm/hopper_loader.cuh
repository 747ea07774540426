// The warp that finds a CTA's tiles, announces them, and has their operands copied into the stages.
#pragma once

#include "kernels/common/cluster.cuh"
#include "kernels/gemm/hopper_storage.cuh"
#include "kernels/gemm/segment_cursor.cuh"

namespace kernrt::gemm {

// A whole warp calls it, with rising units.
__device__ __forceinline__ Tile find_tile(const Arguments& arguments, SegmentCursor& cursor, uint32_t unit,
                                          int32_t member) {
  const HopperConfig& config = arguments.config;
  if (unit >= config.units) return {.tokens = kNoMoreTiles};
  const SegmentTiles found = cursor.find(arguments.params, config.unit_width(), unit / config.column_units);
  if (found.tiles == 0) return {.tokens = kNoMoreTiles};
  return tile_in(config, found.segment, found.tiles, unit - found.first_tile * config.column_units, member);
}

template <class S>
class Loader {
 public:
  __device__ Loader(const Arguments& arguments, S& storage, const Role& role)
      : arguments_(arguments), config_(arguments.config), storage_(storage), role_(role) {}

  __device__ __forceinline__ void run() {
    const bool is_grouped = static_cast<bool>(arguments_.params.indptr);
    if (is_grouped) wait_for_predecessor();
    SegmentCursor cursor;
    typename S::TileTurn turn;
    for (uint32_t unit = cluster_index();; unit += config_.clusters, turn = turn.next()) {
      const Tile tile = find_tile(arguments_, cursor, unit, role_.member);
      if (lane_id() == 0) {
        storage_.tile_ring.wait_drained(turn);
        storage_.tiles[turn.stage()] = tile;
        storage_.tile_ring.mark_filled_by_lanes(turn);
      }
      __syncwarp();
      if (!is_grouped && unit == cluster_index()) {
        prefetch_weights(tile);
        wait_for_predecessor();
      }
      if (tile.tokens == kNoMoreTiles) break;
      if (tile.matrix >= 0) load(tile);
    }
    // The other of a pair still arrives at these barriers.
    for (int left = config_.pair > 1 ? config_.stages : 0; left > 0; --left, turn_.advance(config_.stages))
      storage_.drained[turn_.stage].wait(turn_.parity ^ 1);
  }

 private:
  static constexpr Kind kKind = S::kKind;
  // In the maps' elements. Those of int4 are bytes.
  static constexpr int kTokenLine = 8 * kLineBytes / bits_of(kKind.x);
  static constexpr int kWeightLine = S::kMethod == Method::kDequantised ? S::kWeightRowBytes : kTokenLine;

  // An operand's rows of one tile.
  struct Boxes {
    int32_t first_row, rows, box_rows, matrix;
    bool is_shared;
  };

  __device__ Boxes weights_of(const Tile& tile) const {
    return {tile.first_column, S::kColumns, config_.weight_box,
            arguments_.params.weight.matrix_bytes ? tile.matrix : 0, config_.sharing == Sharing::kWeights};
  }

  // Calls `body(row, coordinates)` for those that this CTA copies.
  template <bool kTransposed, class Body>
  __device__ __forceinline__ void for_own_boxes(const Boxes& boxes, int32_t depth, Body body) const {
#pragma unroll 1
    for (int32_t row = boxes.is_shared ? role_.member * boxes.box_rows : 0; row < boxes.rows;
         row += boxes.box_rows << boxes.is_shared) {
      const int32_t first = boxes.first_row + row;
      body(row, hopper::BoxPlace{kTransposed ? first : depth, kTransposed ? depth : first, boxes.matrix});
    }
  }

  // Keeps memory busy between two launches. L2 stays coherent with what the predecessor writes later.
  __device__ __forceinline__ void prefetch_weights(const Tile& tile) const {
    if (tile.tokens == kNoMoreTiles || tile.first_token > 0 || !cute::elect_one_sync()) return;
#pragma unroll 1
    for (int step = 0; step < lesser(config_.early_steps, role_.steps); ++step) {
      for_own_boxes<kKind.transposed_weight>(
          weights_of(tile), (role_.first_step + step) * kWeightLine,
          [&](int32_t, hopper::BoxPlace place) { hopper::prefetch_box(arguments_.maps.weight, place); });
    }
  }

  __device__ __forceinline__ void load(const Tile& tile) {
    const Boxes weights = weights_of(tile);
    const Boxes tokens{tile.first_token, round_up(tile.tokens, config_.token_box), config_.token_box,
                       arguments_.params.x.matrix_bytes ? tile.batch : 0,
                       config_.sharing == Sharing::kTokens};
    const uint32_t bytes = S::kWeightBytes + S::kTokenLines * tokens.rows * kLineBytes;
    const uint16_t pair_mask = 3 << 2 * role_.part;
#pragma unroll 1
    for (int step = role_.first_step; step < role_.first_step + role_.steps;
         ++step, turn_.advance(config_.stages)) {
      storage_.drained[turn_.stage].wait(turn_.parity ^ 1);
      if (cute::elect_one_sync()) {
        hopper::Barrier& filled = storage_.filled[turn_.stage];
        const uint32_t stage = storage_.stages_address(config_) + turn_.stage * config_.stage_bytes;
        filled.arrive_and_expect_tx(bytes);
        for_own_boxes<kKind.transposed_weight>(
            weights, step * kWeightLine, [&](int32_t row, hopper::BoxPlace place) {
              hopper::load_box(stage + row * S::kWeightRowBytes, arguments_.maps.weight, place, filled,
                               weights.is_shared ? pair_mask : 0, config_.streams_weights);
            });
#pragma unroll
        for (int line = 0; line < S::kTokenLines; ++line) {
          const uint32_t target = stage + S::kWeightBytes + line * config_.width * kLineBytes;
          for_own_boxes<kKind.transposed_x>(
              tokens, (step * S::kTokenLines + line) * kTokenLine, [&](int32_t row, hopper::BoxPlace place) {
                hopper::load_box(target + row * kLineBytes, arguments_.maps.x, place, filled,
                                 tokens.is_shared ? pair_mask : 0, false);
              });
        }
      }
      __syncwarp();
    }
  }

  const Arguments& arguments_;
  const HopperConfig& config_;
  S& storage_;
  const Role role_;
  StageTurn turn_;
};

}  // namespace kernrt::gemm
