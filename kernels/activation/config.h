#pragma once

#include "kernels/activation/params.h"

namespace kernrt::activation {

// Of the output, for each thread.
inline constexpr int kHeldPacks = 1;

inline RowLaunch choose(const RowShape& shape, const Gpu& gpu) {
  const int held_packs = shape.can_be_held() ? kHeldPacks : 0;
  return {spread_items(shape.rows, ceil_div(shape.packs(), greater(held_packs, 1)), gpu), held_packs};
}

}  // namespace kernrt::activation
