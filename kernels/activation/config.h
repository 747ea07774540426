#pragma once

#include "kernels/activation/params.h"
#include "kernels/common/row_tiling.h"

namespace kernrt::activation {

// A thread for each pack of the output.
inline RowTiling choose(const Shape& shape, const Gpu& gpu) {
  return spread_items(shape.rows, shape.width / pack_size(shape.dtype, shape.aligned), gpu);
}

}  // namespace kernrt::activation
