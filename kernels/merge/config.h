#pragma once

#include "kernels/common/row_tiling.h"
#include "kernels/merge/params.h"

namespace kernrt::merge {

// A row stays within one warp, whose lanes can all read its log-sum-exp before one overwrites it.
inline RowTiling choose(const Shape& shape, const Gpu& gpu) {
  const int64_t packs = shape.width / pack_size(shape.dtype, shape.aligned);
  return stack_rows(shape.rows, lanes_for(static_cast<int>(lesser<int64_t>(packs, 32))), 1, gpu);
}

}  // namespace kernrt::merge
