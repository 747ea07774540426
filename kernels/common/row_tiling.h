// How the row ops lay their threads over rows: threadIdx.x and blockIdx.x run along a row, the rest across.
#pragma once

#include <bit>

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/rows.h"

namespace kernrt {

inline constexpr int kRowCtaThreads = 256;
// Of a decode step, where the time between kernels counts. Above the first, products take two tiles of
// tokens.
inline constexpr int kFewTokens = 64, kMostDecodedTokens = 256;

struct RowTiling {
  int lanes;  // threads along a row in one CTA: whole warps, or a power of two that divides one
  int rows_per_cta;
  int tiles;  // CTAs along a row
  // CTAs across rows, in two factors since neither may exceed 65,535.
  int grid_y, grid_z;
};

// The elements that a thread moves at once.
inline int pack_size(DType dtype, bool aligned) { return aligned ? kPackBytes / size_of(dtype) : 1; }

// The fewest lanes that give each item a thread.
inline int lanes_for(int items) {
  return items <= 32 ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(items))) : round_up(items, 32);
}

inline RowTiling tile_rows(int64_t rows, int lanes, int rows_per_cta, int64_t tiles) {
  const int64_t groups = ceil_div(rows, rows_per_cta), layers = greater<int64_t>(ceil_div(groups, 65535), 1);
  return {lanes, rows_per_cta, static_cast<int>(tiles), static_cast<int>(ceil_div(groups, layers)),
          static_cast<int>(layers)};
}

// Narrow rows share a CTA, as far as that leaves no SM idle. A CTA is always whole warps.
inline RowTiling stack_rows(int64_t rows, int lanes, int64_t tiles, const Gpu& gpu) {
  int rows_per_cta = greater(32 / lanes, 1);
  while (2 * rows_per_cta * lanes <= kRowCtaThreads && rows / (2 * rows_per_cta) * tiles >= gpu.sm_count) {
    rows_per_cta *= 2;
  }
  return tile_rows(rows, lanes, rows_per_cta, tiles);
}

// A thread for each of a row's independent items, in tiles of equal size.
inline RowTiling spread_items(int64_t rows, int64_t items, const Gpu& gpu) {
  const int64_t tiles = greater<int64_t>(ceil_div(items, kRowCtaThreads), 1);
  return stack_rows(rows, lanes_for(static_cast<int>(ceil_div(items, tiles))), tiles, gpu);
}

}  // namespace kernrt
