// The gated activations, as a source of cpu_pipeline.h.
#pragma once

#include "kernels/activation/formulas.h"
#include "kernels/common/simd.h"

namespace kernrt::activation {

struct CpuMath {
  using Real = simd::Floats;

  static Real of(float value) { return simd::splat(value); }
  static Real abs(Real x) { return simd::abs(x); }
  static Real min(Real x, Real limit) { return simd::min(x, limit); }
  static Real max(Real x, Real limit) { return simd::max(x, limit); }
  static Real fma(Real a, Real b, Real c) { return a * b + c; }
  static Real divide(Real a, Real b) { return a / b; }
  static Real exp(Real x) { return simd::exp(x); }
};

template <class T>
class CpuGateSource {
 public:
  using Element = T;

  CpuGateSource(const GateInput& input, int32_t row, int64_t) : input_(input), x_(input.x.at<T>(row)) {}

  simd::Floats peek(int64_t start, int count) const {
    const auto [gate, up] = load(start, count);
    switch (input_.function) {
      case Function::kSilu: return gated<Function::kSilu, CpuMath>(gate, up, input_);
      case Function::kGelu: return gated<Function::kGelu, CpuMath>(gate, up, input_);
      case Function::kGeluTanh: return gated<Function::kGeluTanh, CpuMath>(gate, up, input_);
      default: return gated<Function::kClampedSwiglu, CpuMath>(gate, up, input_);
    }
  }

  simd::Floats take(int64_t start, int count) const { return peek(start, count); }

 private:
  struct Halves {
    simd::Floats gate, up;
  };

  Halves load(int64_t start, int count) const {
    if (!input_.interleaved)
      return {simd::load(x_ + start, count), simd::load(x_ + input_.width + start, count)};
    const simd::Floats first = simd::load(x_ + 2 * start, 2 * count);
    const simd::Floats second = simd::load(x_ + 2 * start + simd::kLanes, 2 * count - simd::kLanes);
    return {__builtin_shufflevector(first, second, 0, 2, 4, 6, 8, 10, 12, 14),
            __builtin_shufflevector(first, second, 1, 3, 5, 7, 9, 11, 13, 15)};
  }

  const GateInput& input_;
  const T* x_;
};

}  // namespace kernrt::activation
