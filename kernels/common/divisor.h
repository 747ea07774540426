// Division by a run-time constant, as a multiplication and a shift.
#pragma once

#include "kernels/common/portable.h"

namespace kernrt {

// Exact for dividends in [0, 2^31) and divisors in [1, 2^31).
class Divisor {
 public:
  Divisor() = default;

  KERNRT_HD explicit Divisor(int32_t value) : value_(value) {
    while ((int64_t{1} << (shift_ - 31)) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, static_cast<uint64_t>(value)));
  }

  KERNRT_HD int32_t value() const { return value_; }

  KERNRT_HD int32_t quotient(int32_t dividend) const {
    return static_cast<int32_t>((uint64_t{static_cast<uint32_t>(dividend)} * multiplier_) >> shift_);
  }

  KERNRT_HD int32_t remainder(int32_t dividend) const { return dividend - quotient(dividend) * value_; }

 private:
  int32_t value_ = 1;
  uint32_t multiplier_ = 1u << 31;
  uint32_t shift_ = 31;
};

}  // namespace kernrt
