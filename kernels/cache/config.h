#pragma once

#include "kernels/cache/params.h"
#include "kernels/common/row_tiling.h"

namespace kernrt::cache {

// A thread copies one pack of a key and the same pack of the value, where each has it.
inline int items_per_head(const Shape& shape) {
  return greater(greater(shape.k_dim, shape.v_dim) / pack_size(shape.dtype, shape.aligned), 1);
}

inline RowTiling choose(const Shape& shape, const Gpu& gpu) {
  return spread_items(shape.tokens, shape.heads * items_per_head(shape), gpu);
}

}  // namespace kernrt::cache
