#pragma once

#include "kernels/bits/bitmask.h"
#include "kernels/bits/packing.h"
#include "kernels/common/row_tiling.h"

namespace kernrt::bits {

// Packs of logits, or packed bytes. Their reads are in flight together.
inline constexpr int kItemsPerThread = 4;

// A thread's items are a CTA's width apart, which keeps a warp's accesses contiguous.
KERNRT_HD int64_t item_of(int64_t tile, int lanes, int lane, int turn) {
  return (tile * kItemsPerThread + turn) * lanes + lane;
}

inline RowTiling choose(const BitmaskParams& params, const Gpu& gpu) {
  // A row that starts inside a pack may need one more.
  const int pack = pack_size(params.dtype, true), packs = ceil_div(params.columns + pack - 1, pack);
  return spread_items(params.selected, ceil_div(packs, kItemsPerThread), gpu);
}

inline RowTiling choose(const PackParams& params, const Gpu& gpu) {
  return spread_items(params.rows, ceil_div(params.row_bytes(), kItemsPerThread), gpu);
}

inline RowTiling choose(const SegmentParams& params, const Gpu& gpu) {
  return spread_items(1, ceil_div(params.capacity, kItemsPerThread), gpu);
}

}  // namespace kernrt::bits
