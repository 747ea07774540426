// The portable kernels' tile shapes, and the choice among them.
#pragma once

#include <iterator>
#include <span>

#include "kernels/gemm/params.h"

namespace kernrt::gemm {

inline constexpr int kPortableWarps = 4;

// A CTA's share of the result. Its warps divide the columns, the tokens, and each stage's depth.
struct PortableTile {
  int columns, tokens, depth, stages, column_warps, token_warps;

  // Tiles that leave the depth whole all sum in one order, and so give the same bits.
  KERNRT_HD constexpr int depth_warps() const { return kPortableWarps / (column_warps * token_warps); }
};

// The places in the tables for the tensor cores.
enum TensorTile { kSplit8, kSplit16, kNarrow, kMedium, kLarge };

// The depths and stages let two CTAs share an A100's SM, and keep 2 MB of weights in flight at 4,096 columns.
inline constexpr PortableTile k16BitTiles[] = {
    {.columns = 16, .tokens = 8, .depth = 256, .stages = 4, .column_warps = 1, .token_warps = 1},
    {.columns = 32, .tokens = 16, .depth = 256, .stages = 3, .column_warps = 1, .token_warps = 1},
    {.columns = 64, .tokens = 16, .depth = 128, .stages = 3, .column_warps = 4, .token_warps = 1},
    {.columns = 64, .tokens = 64, .depth = 64, .stages = 4, .column_warps = 2, .token_warps = 2},
    {.columns = 128, .tokens = 128, .depth = 64, .stages = 2, .column_warps = 2, .token_warps = 2},
};
inline constexpr PortableTile kInt8Tiles[] = {
    {.columns = 16, .tokens = 8, .depth = 512, .stages = 4, .column_warps = 1, .token_warps = 1},
    {.columns = 32, .tokens = 16, .depth = 512, .stages = 3, .column_warps = 1, .token_warps = 1},
    {.columns = 64, .tokens = 16, .depth = 256, .stages = 3, .column_warps = 4, .token_warps = 1},
    {.columns = 64, .tokens = 64, .depth = 128, .stages = 4, .column_warps = 2, .token_warps = 2},
    {.columns = 128, .tokens = 128, .depth = 128, .stages = 2, .column_warps = 2, .token_warps = 2},
};
// A block's own sums take as many registers as the totals, which halves the largest tile.
inline constexpr PortableTile kFp8Tiles[] = {
    kInt8Tiles[kSplit8],
    kInt8Tiles[kSplit16],
    kInt8Tiles[kNarrow],
    kInt8Tiles[kMedium],
    {.columns = 128, .tokens = 64, .depth = 128, .stages = 3, .column_warps = 2, .token_warps = 2},
};
inline constexpr PortableTile kInt4Tiles[] = {
    {.columns = 16, .tokens = 8, .depth = 512, .stages = 4, .column_warps = 1, .token_warps = 1},
    {.columns = 32, .tokens = 16, .depth = 512, .stages = 3, .column_warps = 1, .token_warps = 1},
    {.columns = 64, .tokens = 16, .depth = 256, .stages = 4, .column_warps = 4, .token_warps = 1},
    {.columns = 64, .tokens = 64, .depth = 128, .stages = 3, .column_warps = 2, .token_warps = 2},
    {.columns = 128, .tokens = 128, .depth = 64, .stages = 3, .column_warps = 2, .token_warps = 2},
};

enum Float32Tile { kFloat32Split, kFloat32Medium, kFloat32Large };

inline constexpr PortableTile kFloat32Tiles[] = {
    {.columns = 32, .tokens = 16, .depth = 32, .stages = 8, .column_warps = 1, .token_warps = 1},
    {.columns = 64, .tokens = 32, .depth = 32, .stages = 4, .column_warps = 2, .token_warps = 2},
    {.columns = 128, .tokens = 128, .depth = 32, .stages = 2, .column_warps = 2, .token_warps = 2},
};

constexpr std::span<const PortableTile> portable_tiles(Element weight) {
  if (weight == Element::kFloat32) return kFloat32Tiles;
  if (is_16bit(weight)) return k16BitTiles;
  if (is_fp8(weight)) return kFp8Tiles;
  return weight == Element::kInt8 ? kInt8Tiles : kInt4Tiles;
}

// Returns a place in portable_tiles(params.weight.element).
inline int choose_portable(const Params& params, const Gpu& gpu) {
  const std::span<const PortableTile> tiles = portable_tiles(params.weight.element);

  // Only the GPU knows the groups' sizes, so they count as equal.
  const int64_t segments = params.indptr ? clamped(params.groups, 1, likely_tokens(params)) : params.batches;
  const int64_t tokens = params.indptr ? ceil_div<int64_t>(likely_tokens(params), segments) : params.tokens;
  auto ctas_per_sm = [&](int tile) {
    return static_cast<double>(segments * ceil_div(tokens, tiles[tile].tokens)) *
           static_cast<double>(ceil_div<int64_t>(params.columns, tiles[tile].columns)) / gpu.sm_count;
  };

  auto fastest = [&]() -> int {
    if (params.overrides.tile > 0) return (params.overrides.tile - 1) % std::ssize(tiles);
    if (params.weight.element == Element::kFloat32) {
      if (tokens <= 16 || ctas_per_sm(kFloat32Medium) < 0.5) return kFloat32Split;
      return tokens <= 64 || ctas_per_sm(kFloat32Large) < 0.75 ? kFloat32Medium : kFloat32Large;
    }
    if (tokens <= 8) return kSplit8;
    // Wider tiles read x less often, but need many columns to occupy the GPU.
    if (tokens <= 16) return ctas_per_sm(kNarrow) < 2 ? kSplit16 : kNarrow;
    if (ctas_per_sm(kMedium) < (tokens <= 32 ? 1 : 0.25)) return kSplit16;
    return tokens <= 64 || ctas_per_sm(kLarge) < 1 ? kMedium : kLarge;
  };

  int tile = fastest();
  while (params.batch_invariant && tiles[tile].depth_warps() > 1) ++tile;
  return tile;
}

}  // namespace kernrt::gemm
