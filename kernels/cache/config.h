#pragma once

#include "kernels/cache/params.h"
#include "kernels/common/row_tiling.h"

namespace kernrt::cache {

// The elements that a thread moves at once. A copy takes half packs too, for FP8 heads of 72 and the like.
inline int item_size(const Shape& shape) {
  const int full = pack_size(shape.dtype, true);
  if (shape.alignment >= full) return full;
  return shape.is_copy && shape.alignment == full / 2 ? full / 2 : 1;
}

// A thread moves one item of a key and the same item of the value, where each has it.
inline int items_per_head(const Shape& shape) {
  return greater(greater(shape.k_dim, shape.v_dim) / item_size(shape), 1);
}

inline RowTiling choose(const Shape& shape, const Gpu& gpu) {
  return spread_items(shape.tokens, shape.heads * items_per_head(shape), gpu);
}

}  // namespace kernrt::cache
