// Merges the attention states of disjoint sets of keys into that of their union.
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

// `count` states, evenly spaced. `aligned` covers `out_stride` too.
struct StackParams {
  Shape shape;
  int32_t count;
  State first;
  int64_t out_stride, lse_stride;  // bytes from one state to the next
  State merged;                    // its `lse` may be empty, and is then not written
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

// One row of every state in a stack.
class StackRow {
 public:
  KERNRT_HD StackRow(const StackParams& params, int32_t row)
      : outs_(params.first.out.at<const char>(row)),
        lses_(params.first.lse.at<const char>(row)),
        out_stride_(params.out_stride),
        lse_stride_(params.lse_stride) {
    for (int32_t state = 0; state < params.count; ++state) {
      const float lse = lse_of(state);
      if (lse > peak_ || lse != lse) peak_ = lse;  // a NaN stays
    }
    float total = 0.f;
    for (int32_t state = 0; state < params.count; ++state) total += relative_to_peak(state);
    share_of_peak_ = total == 0.f ? 0.f : 1.f / total;
    lse_ = peak_ + logf(total);
  }

  KERNRT_HD float merged_lse() const { return lse_; }

  // The weights add up to 1, so partial sums stay within the range of the values.
  KERNRT_HD float weight_of(int32_t state) const { return relative_to_peak(state) * share_of_peak_; }

  template <class T>
  KERNRT_HD const T* out_of(int32_t state) const {
    return reinterpret_cast<const T*>(outs_ + state * out_stride_);
  }

 private:
  KERNRT_HD float lse_of(int32_t state) const {
    return *reinterpret_cast<const float*>(lses_ + state * lse_stride_);
  }

  KERNRT_HD float relative_to_peak(int32_t state) const {
    const float lse = lse_of(state);
    return lse == -INFINITY ? 0.f : expf(lse == peak_ ? 0.f : lse - peak_);  // the peak may be infinite
  }

  const char *outs_, *lses_;
  int64_t out_stride_, lse_stride_;
  float peak_ = -INFINITY, share_of_peak_, lse_;
};

void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);
void run_cpu(const StackParams& params);
void run_cuda(const StackParams& params, const Stream& stream);

}  // namespace kernrt::merge
