// How sampling's work is laid over a GPU. No choice here changes a result.
#pragma once

#include "kernels/common/row_tiling.h"
#include "kernels/sampling/params.h"

#ifndef X_OCC
#define X_OCC 1
#endif
namespace kernrt::sampling {

// Of a CTA that filters a row.
inline constexpr int kFilterWarps = 16, kFilterThreads = 32 * kFilterWarps;

// A warp for each slice. CTAs grow only while every SM gets one.
inline RowTiling tile_slices(int32_t rows, const Shape& shape, const Gpu& gpu) {
  const int32_t slices = shape.slices();
  int warps = 1;
  while (warps < 4 && 2 * warps <= slices && int64_t{rows} * slices / (2 * warps) >= gpu.sm_count) warps *= 2;
  return slices > warps ? tile_rows(rows, 32 * warps, 1, ceil_div(slices, warps))
                        : stack_rows(rows, 32 * warps, 1, gpu);
}

// The CTAs that share a row's later passes. A small top-k has none.
inline int choose_cluster(const Input& input, const Gpu& gpu) {
  constexpr int kMaxCluster = 8, kSmallTopK = 1024;
  const int32_t top_k = input.count_kept(input.top_k);
  if (gpu.arch < 90 || (top_k > 0 && top_k <= kSmallTopK)) return 1;
  int cluster = 1;
  while (cluster < kMaxCluster && cluster * kFilterWarps < input.shape.slices() &&
         int64_t{input.shape.rows} * 2 * cluster <= gpu.sm_count) {
    cluster *= 2;
  }
  return cluster;
}

}  // namespace kernrt::sampling
