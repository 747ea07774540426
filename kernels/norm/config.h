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
  // Measured between a decode step's products. Those of few tokens would start crowded onto a few SMs.
  return {.tiling = stack_rows(shape.rows, lanes, 1, gpu),
          .held_packs = fits ? per_lane : 0,
          .releases_early = shape.rows > kFewTokens && shape.rows <= kMostDecodedTokens,
          .leaves_room = shape.rows > 16 && shape.rows <= kFewTokens};
}

}  // namespace kernrt::norm
