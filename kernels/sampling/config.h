// How sampling's work is laid over a GPU. No choice here changes a result.
#pragma once

#include "kernels/common/row_tiling.h"
#include "kernels/sampling/params.h"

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

// The CTAs that share a row's later passes: as many as have an SM and slices, but at least `least`.
inline int choose_cluster(const Shape& shape, const Gpu& gpu, int least) {
  constexpr int kMaxCluster = 8;
  int cluster = 1;
  while (gpu.arch >= 90 && cluster < kMaxCluster && cluster * kFilterWarps < shape.slices() &&
         (cluster < least || int64_t{shape.rows} * 2 * cluster <= gpu.sm_count)) {
    cluster *= 2;
  }
  return cluster;
}

// A small top-k makes no such pass.
inline int cluster_to_draw(const Input& input, const Gpu& gpu) {
  constexpr int kSmallTopK = 1024;
  const int32_t top_k = input.count_kept(input.top_k);
  return top_k > 0 && top_k <= kSmallTopK ? 1 : choose_cluster(input.shape, gpu, 1);
}

// The row is read three more times, so the rows in flight should fit shared memory and L2.
inline int cluster_to_write(const Shape& shape, const Gpu& gpu) {
  constexpr int64_t kMostBytes = 256 * 1024;
  return choose_cluster(
      shape, gpu, static_cast<int>(ceil_div(int64_t{shape.vocabulary} * size_of(shape.dtype), kMostBytes)));
}

}  // namespace kernrt::sampling
