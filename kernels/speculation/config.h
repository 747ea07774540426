#pragma once

#include "kernels/speculation/params.h"

namespace kernrt::speculation {

// A warp weighs one block at a step.
inline constexpr int kWeighWarps = 4;
inline constexpr int kTreeThreads = 256;

// The CTAs that weigh one request's row. Each repeats the walk, so they take several steps where that leaves
// enough waves to even out the last. Results do not depend on it.
inline int choose(const Shape& shape, const Gpu& gpu) {
  constexpr int kCtasPerSm = 12, kMaxSteps = 8;
  const int row_steps = greater(ceil_div(shape.blocks(), kWeighWarps), 1);
  const int64_t all_steps = int64_t{shape.batch} * row_steps;
  return ceil_div(row_steps, clamped<int64_t>(all_steps / (gpu.sm_count * kCtasPerSm), 1, kMaxSteps));
}

// What the GPU's first kernel leaves for its second.
struct Scratch {
  Verdict* verdicts;  // [batch]
  Mass* masses;       // [batch, blocks]
  int32_t* rejected;  // [batch, nodes]

  Scratch(void* memory, const Shape& shape)
      : verdicts(static_cast<Verdict*>(memory)),
        masses(reinterpret_cast<Mass*>(verdicts + shape.batch)),
        rejected(reinterpret_cast<int32_t*>(masses + int64_t{shape.batch} * shape.blocks())) {}

  static int64_t bytes(const Shape& shape) {
    return shape.batch * (sizeof(Verdict) + shape.blocks() * sizeof(Mass) + shape.nodes * sizeof(int32_t));
  }
};

}  // namespace kernrt::speculation
