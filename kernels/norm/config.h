#pragma once

#include "kernels/norm/params.h"

namespace kernrt::norm {

// A thread holds two packs of a row of up to this many, and four of a wider one.
inline constexpr int kMostPacksInPairs = 2 * kRowCtaThreads;

// The lanes fix the order of the sum, so they depend on the width and the dtype alone.
inline RowLaunch choose(const RowShape& shape, const Gpu& gpu) {
  const int64_t packs = shape.packs();
  const int per_lane = packs <= kMostPacksInPairs ? 2 : 4;
  const int lanes = lanes_for(static_cast<int>(lesser<int64_t>(ceil_div(packs, per_lane), kMaxRowLanes)));
  const bool fits = shape.aligned && packs <= lanes * per_lane;
  return {stack_rows(shape.rows, lanes, 1, gpu), fits ? per_lane : 0};
}

}  // namespace kernrt::norm
