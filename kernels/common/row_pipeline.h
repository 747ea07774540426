// The shape and the launch of the kernels in row_pipeline.cuh.
#pragma once

#include "kernels/common/row_tiling.h"

namespace kernrt {

inline constexpr int kMaxRowLanes = 1024;
// Wider rows are streamed, since a kernel that holds its packs counts columns in 32 bits.
inline constexpr int64_t kMaxHeldWidth = 1 << 29;
// The first rows are fetched into L2 while the predecessor runs: those of this many threads for each SM.
inline constexpr int kPrefetchingThreadsPerSm = 2048;

struct RowShape {
  int32_t rows;
  int64_t width;  // of the result
  DType dtype;    // of the input
  bool aligned;   // all rows are whole, aligned packs

  int pack() const { return pack_size(dtype, true); }
  int64_t packs() const { return ceil_div(width, pack()); }
  bool can_be_held() const { return aligned && width <= kMaxHeldWidth; }
};

struct RowLaunch {
  RowTiling tiling;
  int held_packs;  // by each thread in registers, or 0 if each pass reads the row again
  // It lets its successor start before its own wait, so that a product can prefetch under the kernel before
  // it.
  bool releases_early = false;
  bool leaves_room = false;  // as in LaunchShape
};

inline int32_t prefetched_rows(const RowTiling& tiling, const Gpu& gpu) {
  return static_cast<int32_t>(gpu.sm_count * kPrefetchingThreadsPerSm /
                              (int64_t{tiling.lanes} * tiling.tiles));
}

}  // namespace kernrt
