// How a product is laid over a Hopper GPU: the tiles, who takes which, and the shared memory.
#pragma once

#include "kernels/common/divisor.h"
#include "kernels/gemm/scatter.h"
#include "kernels/gemm/segments.h"

namespace kernrt::gemm {

// What a step of the mainloop does beyond its products.
enum class Method {
  kPlain,        // 16-bit and int8: nothing
  kPromoted,     // FP8: adds its sum to an fp32 total
  kBlocked,      // the same, times the block's scales
  kDequantised,  // dequantises the weights first
};

constexpr Method method_of(const Params& params) {
  if (params.weight.element == Element::kInt4) return Method::kDequantised;
  return params.blocked ? Method::kBlocked : is_fp8(params.x.element) ? Method::kPromoted : Method::kPlain;
}

KERNRT_HD constexpr bool has_step_scales(Method method) { return method >= Method::kBlocked; }

// Named by their columns. Two narrow CTAs share an SM, so a launch can begin under the one before it.
enum class TileClass { kNarrow64, kNarrow128, kWide128, kWide256, kWide192 };
inline constexpr int kTileClasses = 5;

inline constexpr int kBandColumns = 64;  // of one WGMMA
inline constexpr int kLineBytes = 128;   // of a swizzled row in shared memory
inline constexpr int kMostSharedBytes = 227 * 1024;
inline constexpr int kMaxStages = 16, kMaxCluster = 8;
inline constexpr int kScaleSlots = 4;     // steps, or runs of int4, whose scales are loaded together
inline constexpr int kChunkTokens = 64;   // of a band, that are staged for storing together
inline constexpr int kStoredTokens = 16;  // by one tensor copy

struct TileShape {
  Method method;
  int consumers, bands;  // warpgroups, and the bands of each
  int max_width;         // in tokens: as many as the registers hold sums for
  int ctas_per_sm;

  KERNRT_HD constexpr int columns() const { return consumers * bands * kBandColumns; }
  // Elsewhere the weights are WGMMA's rows. But then a lane needs the scales of a quarter of the tokens in
  // every step, and the largest tile has no registers for them.
  KERNRT_HD constexpr bool tokens_are_rows() const { return method == Method::kBlocked && bands == 2; }
  // Of a scale or a bias, that each consumer stages for its epilogue.
  KERNRT_HD constexpr int epilogue_factors() const { return tokens_are_rows() ? columns() : max_width; }
  KERNRT_HD constexpr int weight_row_bytes() const {
    return method == Method::kDequantised ? kLineBytes / 2 : kLineBytes;
  }
  KERNRT_HD constexpr int weight_bytes() const { return columns() * weight_row_bytes(); }
  KERNRT_HD constexpr int token_lines() const { return method == Method::kDequantised ? 2 : 1; }

  // A slot holds a word for each column of int4, or for each token of each block of columns. The padding
  // keeps the writers off each other's banks.
  KERNRT_HD constexpr int scale_blocks() const { return ceil_div(columns(), kBlock); }
  KERNRT_HD constexpr int slot_words() const {
    return 8 + (method == Method::kDequantised ? columns() : scale_blocks() * max_width);
  }

  // Barriers, tiles and scales.
  KERNRT_HD constexpr int header_bytes() const {
    const int scale_words = has_step_scales(method) ? 2 * kScaleSlots * slot_words() : 0;
    return round_up(640 + 4 * (consumers * epilogue_factors() + scale_words), 1024);
  }

  KERNRT_HD constexpr int dump_pitch() const { return columns() + 4; }
};

KERNRT_HD constexpr TileShape shape_of(TileClass tile, Method method) {
  switch (tile) {
    case TileClass::kNarrow64: return {method, 1, 1, 64, 2};
    case TileClass::kNarrow128: return {method, 2, 1, has_step_scales(method) ? 32 : 64, 2};
    case TileClass::kWide128:
      return {method, 2, 1, method == Method::kPlain ? 256 : has_step_scales(method) ? 128 : 192, 1};
    case TileClass::kWide192: return {method, 3, 1, method == Method::kPlain ? 192 : 112, 1};
    default: return {method, 2, 2, 128, 1};
  }
}

// With a gate, a stage takes runs of this many gates, each followed by its ups, so that one lane sums both. A
// tile's columns count rows in that order.
KERNRT_HD constexpr int gate_run(Method method) { return method == Method::kBlocked ? kBlock : 8; }

// Of the columns: whole runs, that leave whole packs of 16 bytes.
constexpr int gated_multiple(Method method) {
  return 2 * gate_run(method) * (method == Method::kPromoted ? 2 : 1);
}

// The row of the weights that such a column is.
KERNRT_HD constexpr int32_t gated_row(uint32_t column, uint32_t run, int32_t columns, bool interleaved) {
  const int32_t pair = column / (2 * run) * run + column % run, is_up = column / run % 2;
  return interleaved ? 2 * pair + is_up : pair + is_up * (columns / 2);
}

// How a result is staged. A gate halves it, and with FP8 operands so does quantising.
struct Staging {
  int columns_per_word;  // of 16 bits
  int line_bytes;        // of one token in a chunk
  int least_tokens;      // that are written together
};

KERNRT_HD constexpr Staging staging_of(Method method, bool gated) {
  if (!gated) return {1, kLineBytes, kStoredTokens};
  if (method == Method::kBlocked) return {4, kLineBytes, kStoredTokens};
  if (method == Method::kPromoted) return {4, kLineBytes / 4, 2 * kStoredTokens};
  return {2, kLineBytes / 2, 2 * kStoredTokens};
}

// A pair of CTAs loads half of one operand each, and multicasts it.
enum class Sharing { kNone, kTokens, kWeights };

// How a segment's units are numbered: in stripes of a few units of tokens, across all columns, so that those
// in flight share their operands in L2. `By` is a Divisor where the host can make one.
template <class By>
struct Raster {
  By stripe_units, height, last_height;
  int32_t whole_stripes;
  int32_t width;  // of every tile but the last
};

// What keeps memory busy between two products. In a round, each CTA asks for one piece.
struct Prefetches {
  // While the predecessor runs: the weights of the first steps at once, and then a round every `pace` cycles,
  // first of this product's weights and then of the next one's.
  int32_t early_steps, own_rounds, next_rounds, pace;
  int32_t last_rounds;  // of the next one's, after a CTA's last step
  Scatter own, next;
};

struct HopperConfig {
  TileClass tile;
  TileShape shape;
  Sharing sharing;
  int32_t width;  // the most tokens of a tile
  int32_t split;  // CTAs, or pairs, of a cluster that each sum a part of the depth
  int32_t steps;  // of the whole depth

  // A unit is the tile, or the two, of one cluster.
  int32_t column_units, units;
  int32_t stripe;  // its most units of tokens
  int32_t clusters;

  int32_t stages;
  int32_t token_box, weight_box;  // rows of one tensor copy
  // A box that overhangs its array is slow to copy, so the last rows have a box of their own size. 0 if none
  // do.
  int32_t token_tail, weight_tail;
  Prefetches prefetches;
  bool releases_early;     // a stage is freed before the next is waited for, as memory is the bound
  bool fetches_256_bytes;  // for each miss in L2
  bool streams_weights;    // they are read once
  bool gated;

  // Without staging the sums are dumped over the stages, so each cluster can take one unit only.
  int32_t staged_chunks;

  int32_t slots_per_step;  // 1, or one for each run of int4
  Divisor group_size;

  // These follow from the rest, but a kernel would work them out again in every step.
  int32_t pair;  // 2 if CTAs share
  int32_t stage_bytes, chunk_bytes, stages_offset;
  Divisor parts, batch_units, token_boxes;
  Raster<Divisor> raster;  // of each batch, if there are no groups

  KERNRT_HD int32_t cluster() const { return pair * split; }
  KERNRT_HD int32_t unit_width() const { return sharing == Sharing::kWeights ? 2 * width : width; }
  // The sums, then a scale for each token, and a scale and a bias for each column.
  int32_t dump_bytes() const { return 4 * (width * shape.dump_pitch() + width + 2 * shape.columns()); }
  int32_t shared_bytes() const {
    return stages_offset + greater(stages * stage_bytes, staged_chunks ? 0 : dump_bytes());
  }
};

// A CTA's place in its cluster.
struct Role {
  int32_t member;  // of its pair
  int32_t part, first_step, steps;

  KERNRT_HD Role(const HopperConfig& config, int32_t rank)
      : member(rank & (config.pair - 1)),
        part(rank >> (config.pair - 1)),
        first_step(config.parts.quotient(part * config.steps)),
        steps(config.parts.quotient((part + 1) * config.steps) - first_step) {}
};

// Its columns may lie wholly beyond the weights, and it may have no tokens, if the other of its pair has
// work.
struct Tile {
  int32_t batch, first_token, tokens, first_column, matrix;
};

// As Divisor, for a number that only the GPU knows.
struct PlainDivisor {
  int32_t divisor;

  KERNRT_HD explicit PlainDivisor(int32_t value) : divisor(value) {}
  KERNRT_HD int32_t value() const { return divisor; }
  KERNRT_HD int32_t quotient(int32_t dividend) const {
    return static_cast<uint32_t>(dividend) / static_cast<uint32_t>(divisor);
  }
};

// A segment's tiles are equally wide, and no wider than they need be.
template <class By>
KERNRT_HD Raster<By> raster_of(const HopperConfig& config, int32_t tokens, int32_t token_units) {
  const int32_t height = lesser(config.stripe, token_units), whole_stripes = token_units / height;
  const int32_t tiles = config.sharing == Sharing::kWeights ? 2 * token_units : token_units;
  const int32_t spare = config.shape.tokens_are_rows() ? kChunkTokens - 1 : kStoredTokens - 1;
  return {By(height * config.column_units), By(height), By(greater(1, token_units - whole_stripes * height)),
          whole_stripes, lesser(config.width, ((tokens - 1) / tiles + 1 + spare) & ~spare)};
}

template <class By>
KERNRT_HD Tile tile_in(const HopperConfig& config, const Raster<By>& raster, const Segment& segment,
                       int32_t unit, int32_t member) {
  const int32_t stripe = raster.stripe_units.quotient(unit),
                within = unit - stripe * raster.stripe_units.value();
  const By height = stripe < raster.whole_stripes ? raster.height : raster.last_height;
  int32_t column = height.quotient(within),
          row = stripe * raster.height.value() + within - column * height.value();
  if (config.sharing == Sharing::kTokens) column = 2 * column + member;
  if (config.sharing == Sharing::kWeights) row = 2 * row + member;
  const int32_t skipped = lesser(row * raster.width, segment.tokens);
  return {segment.batch, segment.first_token + skipped, lesser(raster.width, segment.tokens - skipped),
          column * config.shape.columns(), segment.matrix};
}

// Without groups.
KERNRT_HD Tile dense_tile(const Params& params, const HopperConfig& config, int32_t unit, int32_t member) {
  const int32_t batch = config.batch_units.quotient(unit);
  return tile_in(config, config.raster, {batch, 0, params.tokens, batch},
                 unit - batch * config.batch_units.value(), member);
}

// The rows of an operand that a tile's stages receive: whole boxes, and then perhaps the tail.
struct LoadedRows {
  int32_t whole, all;
};

KERNRT_HD LoadedRows loaded_tokens(const Params& params, const HopperConfig& config, const Tile& tile) {
  const int32_t rows = config.token_boxes.quotient(tile.tokens + config.token_box - 1) * config.token_box;
  const int32_t whole = rows - config.token_box, left = params.tokens - tile.first_token;
  return rows > 0 && config.token_tail > 0 && left - whole == config.token_tail ? LoadedRows{whole, left}
                                                                                : LoadedRows{rows, rows};
}

// Not for transposed weights, which are loaded whole.
KERNRT_HD LoadedRows loaded_weights(const Params& params, const HopperConfig& config, const Tile& tile,
                                    int32_t columns) {
  const int32_t rows = clamped(params.columns - tile.first_column, 0, columns);
  return {rows == columns || rows == 0 ? rows : rows - config.weight_tail, rows};
}

// The widths that a kernel has mainloops for: 8 and the multiples of 16, or those of 64 alone.
KERNRT_HD constexpr int32_t fitting_width(int32_t tokens, bool coarse) {
  return coarse ? round_up(greater(tokens, 1), 64) : tokens <= 8 ? 8 : round_up(tokens, 16);
}

// Transposed tokens come in boxes of 64. They and e5m2 are too rare to earn more code.
KERNRT_HD constexpr bool is_coarse(Element x, Element weight, bool transposed_x) {
  return transposed_x || x == Element::kE5M2 || weight == Element::kE5M2;
}

KERNRT_HD constexpr bool has_tile(TileClass tile, Method method, bool coarse, bool gated = false) {
  if (gated && method == Method::kBlocked) return tile == TileClass::kWide256;
  if (tile == TileClass::kNarrow64 || tile == TileClass::kWide128) return true;
  return !coarse && (tile != TileClass::kWide192 || !has_step_scales(method));
}

}  // namespace kernrt::gemm
