#pragma once

#include "kernels/pages/params.h"

namespace kernrt::pages {

inline constexpr int kCtaThreads = 256;

// The number of CTAs, whose threads stride over the items. It is bounded since each reads all of qo_indptr.
inline int choose(int32_t items, const Gpu& gpu) {
  return static_cast<int>(lesser<int64_t>(ceil_div(int64_t{items}, kCtaThreads), 2 * gpu.sm_count));
}

}  // namespace kernrt::pages
