#pragma once

#include "kernels/common/row_tiling.h"
#include "kernels/sampling/params.h"

namespace kernrt::sampling {

inline constexpr int kLanes = 128;
inline constexpr int kTokensPerLane = 16;
// What a CTA reads at once.
inline constexpr int kStepTokens = kLanes * kTokensPerLane;

struct Config {
  RowTiling search;  // a CTA for each slice of each row
  int slice_tokens;
  RowTiling pick;  // a warp for each row, if rows have several slices
};

inline int steps_per_row(const Shape& shape) { return greater(ceil_div(shape.vocabulary, kStepTokens), 1); }

// Enough for the finest slices, so that it holds on any GPU.
inline int64_t scratch_bytes(const Shape& shape) {
  const int64_t slices = steps_per_row(shape);
  return slices == 1 ? 0 : shape.rows * slices * int64_t{sizeof(Candidate)};
}

// Slices grow, to spread a CTA's fixed costs, only while several waves of CTAs remain to even out the last.
inline Config choose(const Shape& shape, const Gpu& gpu) {
  constexpr int kCtasPerSm = 32, kMaxSteps = 8;
  const int64_t all_steps = int64_t{shape.rows} * steps_per_row(shape);
  const int steps = static_cast<int>(clamped<int64_t>(all_steps / (gpu.sm_count * kCtasPerSm), 1, kMaxSteps));
  return {tile_rows(shape.rows, kLanes, 1, ceil_div(steps_per_row(shape), steps)), steps * kStepTokens,
          stack_rows(shape.rows, 32, 1, gpu)};
}

}  // namespace kernrt::sampling
