// The warp that finds a CTA's tiles, announces them, and has their operands copied into the stages.
#pragma once

#include "kernels/common/cluster.cuh"
#include "kernels/gemm/hopper_prefetch.cuh"
#include "kernels/gemm/segment_cursor.cuh"

namespace kernrt::gemm {

// In a map of gated weights, where a box begins a run.
struct RunPlace {
  int32_t within_line, is_up, run, matrix;
};

// As those of a BoxPlace.
template <bool kMulticasts>
__device__ __forceinline__ void load_box(uint32_t target, const CUtensorMap& map, RunPlace at,
                                         hopper::Barrier& barrier, uint16_t ctas, uint64_t hint) {
  auto* word = reinterpret_cast<uint64_t*>(&barrier);
  void* shared = __cvta_shared_to_generic(target);
  if constexpr (kMulticasts) {
    cute::SM90_TMA_LOAD_MULTICAST_5D::copy(&map, word, ctas, hint, shared, at.within_line, 0, at.is_up,
                                           at.run, at.matrix);
  } else {
    cute::SM90_TMA_LOAD_5D::copy(&map, word, hint, shared, at.within_line, 0, at.is_up, at.run, at.matrix);
  }
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, RunPlace at) {
  cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&map, at.within_line, 0, at.is_up, at.run, at.matrix);
}

template <class S>
class Loader {
 public:
  __device__ Loader(const Arguments& arguments, S& storage, const Role& role)
      : arguments_(arguments), config_(arguments.config), storage_(storage), role_(role) {}

  __device__ __forceinline__ void run() {
    const bool is_grouped = static_cast<bool>(arguments_.params.indptr);
    uint32_t unit = cluster_index();
    Tile tile{};
    SegmentCursor cursor;
    if (!is_grouped) {
      tile = dense_tile(arguments_.params, config_, unit, role_.member);
      if (tile.first_token == 0) prefetch_first_steps(tile);
    } else if (arguments_.params.has_settled_groups) [[unlikely]] {
      tile = grouped_tile<Via::kL2>(cursor, unit);
      if (tile.tokens > 0 && tile.matrix >= 0) prefetch_first_steps(tile);
    }
    S::wait_for_init(config_);
    wait_for_predecessor();
    for (typename S::TileTurn turn;; unit += config_.clusters, turn = turn.next()) {
      if (unit >= config_.units) {
        tile.tokens = kNoMoreTiles;
      } else if (is_grouped) [[unlikely]] {
        if (unit != cluster_index() || !arguments_.params.has_settled_groups)
          tile = grouped_tile(cursor, unit);
      } else if (unit != cluster_index()) [[unlikely]] {
        tile = dense_tile(arguments_.params, config_, unit, role_.member);
      }
      storage_.tile_ring.wait_drained(turn);
      if (cute::elect_one_sync()) {
        storage_.tiles[turn.stage()] = tile;
        storage_.tile_ring.mark_filled_by_lanes(turn);
      }
      if (tile.tokens == kNoMoreTiles) break;
      if (tile.matrix < 0) continue;
      if (!kShares || config_.sharing == Sharing::kNone) {
        load<Sharing::kNone>(tile);
      } else {
        config_.sharing == Sharing::kTokens ? load<Sharing::kTokens>(tile) : load<Sharing::kWeights>(tile);
      }
    }
    // The other of a pair still arrives at these barriers, and a prefetch would delay the last copies.
    if (config_.pair == 1 && config_.prefetches.last_rounds == 0) return;
#pragma unroll 1
    for (int left = config_.stages; left > 0; --left, turn_.advance(config_.stages))
      storage_.drained[turn_.stage].wait(turn_.parity ^ 1);
    prefetch_after_last_step(config_.prefetches);
  }

 private:
  static constexpr Kind kKind = S::kKind;
  static constexpr bool kShares = S::kMethod != Method::kDequantised;
  // In the maps' elements. Those of int4 are bytes.
  static constexpr int kTokenLine = 8 * kLineBytes / bits_of(kKind.x);
  static constexpr int kWeightLine = kShares ? kTokenLine : S::kWeightRowBytes;

  template <Via kVia = Via::kL1>
  __device__ __forceinline__ Tile grouped_tile(SegmentCursor& cursor, uint32_t unit) const {
    const SegmentTiles found =
        cursor.find<kVia>(arguments_.params, config_.unit_width(), unit / config_.column_units);
    Tile tile{.tokens = kNoMoreTiles};
    if (found.tiles > 0) {
      tile = tile_in(config_, raster_of<PlainDivisor>(config_, found.segment.tokens, found.tiles),
                     found.segment, unit - found.first_tile * config_.column_units, role_.member);
    }
    return {0, uniform(tile.first_token), uniform(tile.tokens), uniform(tile.first_column),
            uniform(tile.matrix)};
  }

  template <bool kTransposed>
  __device__ static hopper::BoxPlace place_of(int32_t row, int32_t depth, int32_t matrix) {
    return {kTransposed ? row : depth, kTransposed ? depth : row, matrix};
  }

  __device__ static auto weight_place(int32_t column, int32_t step, int32_t matrix) {
    if constexpr (kKind.gated) {
      const int32_t half_runs = static_cast<uint32_t>(column) / gate_run(S::kMethod);
      return RunPlace{step * kWeightLine, half_runs & 1, half_runs >> 1, matrix};
    } else {
      return place_of<kKind.transposed_weight>(column, step * kWeightLine, matrix);
    }
  }

  __device__ __forceinline__ LoadedRows weight_rows(const Tile& tile) const {
    if constexpr (kKind.transposed_weight) return {S::kColumns, S::kColumns};
    return loaded_weights(arguments_.params, config_, tile, S::kColumns);
  }

  // Calls `body(map, row)` for each box of the weights that this CTA copies.
  template <class Body>
  __device__ __forceinline__ void for_weight_boxes(LoadedRows rows, bool is_shared, Body body) const {
    const TensorMaps& maps = arguments_.maps;
    if constexpr (kKind.transposed_weight) {
#pragma unroll
      for (int box = 0; box < S::kColumns / 64; ++box) {
        if (!is_shared || box % 2 == role_.member) body(maps.weight, 64 * box);
      }
    } else if (const int32_t row = is_shared ? role_.member * (S::kColumns / 2) : 0; row < rows.all) {
      body(row < rows.whole ? maps.weight : maps.weight_tail, row);
    }
  }

  __device__ int32_t weight_matrix(const Tile& tile) const {
    return arguments_.params.weight.matrix_bytes ? tile.matrix : 0;
  }

  // Keeps memory busy between two launches. L2 stays coherent with what the predecessor writes later.
  __device__ __forceinline__ void prefetch_first_steps(const Tile& tile) const {
    const int32_t matrix = weight_matrix(tile), steps = lesser(config_.prefetches.early_steps, role_.steps);
#pragma unroll 1
    for (int32_t step = role_.first_step; step < role_.first_step + steps; ++step) {
      for_weight_boxes(weight_rows(tile), config_.sharing == Sharing::kWeights,
                       [&](const CUtensorMap& map, int32_t row) {
                         if (cute::elect_one_sync())
                           prefetch_box(map, weight_place(tile.first_column + row, step, matrix));
                       });
    }
  }

  // A narrow tile's step lasts about 200 cycles, so this loop must stay short and in uniform registers.
  template <Sharing kSharing>
  __device__ __forceinline__ void load(const Tile& tile) {
    constexpr bool kSharesTokens = kSharing == Sharing::kTokens,
                   kSharesWeights = kSharing == Sharing::kWeights;
    const int32_t box = config_.token_box, first_row = kSharesTokens ? role_.member * box : 0;
    const int32_t x_matrix = arguments_.params.x.matrix_bytes ? tile.batch : 0, matrix = weight_matrix(tile);
    const LoadedRows weights = weight_rows(tile), tokens = loaded_tokens(arguments_.params, config_, tile);
    const uint32_t bytes = weights.all * S::kWeightRowBytes + S::kTokenLines * tokens.all * kLineBytes,
                   base = uniform(shared_address(&storage_));
    const uint16_t pair_mask = 3 << 2 * role_.part;
    const uint64_t weight_hint = hopper::cache_hint(config_.streams_weights);
#pragma unroll 1
    for (int step = role_.first_step; step < role_.first_step + role_.steps;
         ++step, turn_.advance(config_.stages)) {
      S& storage = shared_at<S>(base);
      hopper::Barrier& filled = storage.filled[turn_.stage];
      const uint32_t stage = base + config_.stages_offset + turn_.stage * config_.stage_bytes;
      storage.drained[turn_.stage].wait(turn_.parity ^ 1);
      if (!cute::elect_one_sync()) continue;
      filled.arrive_and_expect_tx(bytes);
      for_weight_boxes(weights, kSharesWeights, [&](const CUtensorMap& map, int32_t row) {
        load_box<kSharesWeights>(stage + row * S::kWeightRowBytes, map,
                                 weight_place(tile.first_column + row, step, matrix), filled, pair_mask,
                                 weight_hint);
      });
#pragma unroll 1
      for (int32_t row = first_row; row < tokens.all; row += box << kSharesTokens) {
        const CUtensorMap& map = row < tokens.whole ? arguments_.maps.x : arguments_.maps.x_tail;
#pragma unroll
        for (int line = 0; line < S::kTokenLines; ++line) {
          hopper::load_box<kSharesTokens>(
              stage + S::kWeightBytes + (line * config_.width + row) * kLineBytes, map,
              place_of<kKind.transposed_x>(tile.first_token + row,
                                           (step * S::kTokenLines + line) * kTokenLine, x_matrix),
              filled, pair_mask, hopper::cache_hint(false));
        }
      }
    }
  }

  const Arguments& arguments_;
  const HopperConfig& config_;
  S& storage_;
  const Role role_;
  StageTurn turn_;
};

}  // namespace kernrt::gemm
