// What turns stored values into real ones: real = stored * scale.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/common/portable.h"

namespace kernrt {

KERNRT_HD bool is_scale(float value) { return value >= 0 && value <= FLT_MAX; }

// A number from the host, or an array with one value for all heads or one for each.
struct HeadScale {
  const float* values = nullptr;
  int64_t stride = 0;
  float scalar = 1;  // 1 where there is an array

  KERNRT_HD bool is_one() const { return values == nullptr && scalar == 1; }

  // NaN for a value that is no scale.
  KERNRT_HD float operator[](int32_t head) const {
    if (values == nullptr) return scalar;
    const float value = values[head * stride];
    return is_scale(value) ? value : NAN;
  }
};

}  // namespace kernrt
