#pragma once

#include "kernels/common/row_tiling.h"
#include "kernels/rope/params.h"

namespace kernrt::rope {

// A thread rotates two packs of one head. A CTA has one token, and is large since each finds the angles anew.
inline RowTiling choose(const Shape& shape, const Gpu&) {
  constexpr int kItemsPerCta = 384;
  const int items = (shape.q_heads + shape.k_heads) * (shape.pairs / pack_size(shape.dtype, shape.aligned));
  const int tiles = ceil_div(items, kItemsPerCta);
  const int lanes = greater(ceil_div(items, greater(tiles, 1)), shape.pairs);
  return tile_rows(shape.tokens, round_up(lanes, 32), 1, tiles);
}

}  // namespace kernrt::rope
