// Merges the attention states of two disjoint sets of keys into that of their union.
#pragma once

#include <cmath>

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/rows.h"

namespace kernrt::merge {

struct Shape {
  int32_t rows;
  int64_t width;
  DType dtype;
  bool aligned;  // all rows are whole, aligned packs
};

struct State {
  Rows out;
  Rows lse;  // one fp32 a row
};

struct Params {
  Shape shape;
  State a, b, merged;
};

// A state of weight 0 must not be read as a number: an empty one may hold NaN.
struct Weights {
  float a, b, lse;
};

KERNRT_HD Weights weigh(float lse_a, float lse_b) {
  if (lse_a == -INFINITY && lse_b == -INFINITY) return {0.f, 0.f, -INFINITY};
  const float ratio = expf(-fabsf(lse_a - lse_b));
  const float heavy = 1.f / (1.f + ratio), light = ratio * heavy, gain = log1pf(ratio);
  return lse_a >= lse_b ? Weights{heavy, light, lse_a + gain} : Weights{light, heavy, lse_b + gain};
}

void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::merge
