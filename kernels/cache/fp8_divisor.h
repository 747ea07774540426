// Division of many values by one scale, without the branch that a GPU's own division takes for each.
#pragma once

#include <cmath>

#include "kernels/common/portable.h"

namespace kernrt::cache {

// The product with a correctly rounded reciprocal, corrected once by its exact remainder, is the correctly
// rounded quotient unless a step leaves fp32's range. For the scales that it takes, that happens only to
// quotients which FP8 stores as zero or saturates.
class Fp8Divisor {
 public:
  KERNRT_HD static bool takes(float scale) { return scale >= 0x1p-40f && scale <= 0x1p40f; }

  KERNRT_HD explicit Fp8Divisor(float scale) : scale_(scale), reciprocal_(1.f / scale) {}

  KERNRT_HD float quotient(float real) const {
    const float estimate = real * reciprocal_;
    // This order of signs keeps that of a zero.
    const float corrected = fmaf(-reciprocal_, fmaf(scale_, estimate, -real), estimate);
    return fabsf(estimate) < 0x1p20f ? corrected : estimate;
  }

 private:
  float scale_, reciprocal_;
};

}  // namespace kernrt::cache
