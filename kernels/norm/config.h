#pragma once

#include "kernels/common/row_tiling.h"
#include "kernels/norm/params.h"

namespace kernrt::norm {

inline constexpr int kMaxLanes = 1024;

struct Config {
  RowTiling tiling;
  int held_packs;  // by each thread in registers: 2 or 4, or 0 if the row is read twice
};

// The lanes fix the order of the sum, so they depend on the width and the dtype alone.
inline Config choose(const Shape& shape, const Gpu& gpu) {
  const int64_t packs = ceil_div(shape.width, pack_size(shape.dtype, true));
  const int per_lane = packs <= 2 * kRowCtaThreads ? 2 : 4;
  const int lanes = lanes_for(static_cast<int>(lesser<int64_t>(ceil_div(packs, per_lane), kMaxLanes)));
  const bool fits = shape.aligned && packs <= lanes * per_lane;
  return {stack_rows(shape.rows, lanes, 1, gpu), fits ? per_lane : 0};
}

}  // namespace kernrt::norm
