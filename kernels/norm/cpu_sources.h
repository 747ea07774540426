// The norms, as sources of cpu_pipeline.h.
#pragma once

#include <cmath>
#include <utility>

#include "kernels/common/simd.h"
#include "kernels/norm/params.h"

namespace kernrt::norm {

// The mean over a row of `term(start, count)`, whose lanes beyond `count` are 0.
template <class Term>
float mean_of(int64_t width, const Term& term) {
  // Two sums take turns, so that an addition need not wait for the one before it.
  simd::Floats sum{}, other_sum{};
  simd::for_each_vector(
      width, [&](int64_t start, int count) { sum = std::exchange(other_sum, sum + term(start, count)); });
  return simd::horizontal_sum(sum + other_sum) / width;
}

template <class T, bool kAdds>
class CpuRmsSource {
 public:
  using Element = T;

  CpuRmsSource(const RmsInput& input, int32_t row, int64_t width)
      : x_(input.x.at<T>(row)),
        residual_(input.residual.at<T>(row)),
        weight_(static_cast<const T*>(input.weight)),
        weight_offset_(input.weight_offset) {
    const float squares = mean_of(width, [&](int64_t start, int count) {
      const simd::Floats values = load(start, count);
      return values * values;
    });
    scale_ = 1.f / std::sqrt(squares + input.eps);
  }

  simd::Floats peek(int64_t start, int count) const { return normalised(load(start, count), start, count); }

  simd::Floats take(int64_t start, int count) const {
    const simd::Floats values = load(start, count);
    if (kAdds) simd::store(residual_ + start, values, count);
    return normalised(values, start, count);
  }

 private:
  simd::Floats load(int64_t start, int count) const {
    const simd::Floats values = simd::load(x_ + start, count);
    return kAdds ? values + simd::load(residual_ + start, count) : values;
  }

  simd::Floats normalised(simd::Floats values, int64_t start, int count) const {
    return values * scale_ * (simd::load(weight_ + start, count) + weight_offset_);
  }

  const T* x_;
  T* residual_;
  const T* weight_;
  float weight_offset_, scale_;
};

// The mean is rounded, which matters if it dwarfs the deviations. `rest_` is what is left of it in them.
template <class T, class Weight>
class CpuLayerSource {
 public:
  using Element = T;

  CpuLayerSource(const LayerInput& input, int32_t row, int64_t width)
      : x_(input.x.at<T>(row)),
        weight_(static_cast<const Weight*>(input.weight)),
        bias_(static_cast<const Weight*>(input.bias)) {
    mean_ = mean_of(width, [&](int64_t start, int count) { return simd::load(x_ + start, count); });
    rest_ = mean_of(width, [&](int64_t start, int count) { return deviations(start, count); });
    const float variance = mean_of(width, [&](int64_t start, int count) {
      const simd::Floats values = simd::kLaneIndex < count ? deviations(start, count) - rest_ : 0.f;
      return values * values;
    });
    scale_ = 1.f / std::sqrt(variance + input.eps);
  }

  simd::Floats take(int64_t start, int count) const {
    const simd::Floats bias = bias_ ? simd::load(bias_ + start, count) : simd::Floats{};
    return (deviations(start, count) - rest_) * scale_ * simd::load(weight_ + start, count) + bias;
  }

 private:
  simd::Floats deviations(int64_t start, int count) const {
    return simd::load(x_ + start, count, mean_) - mean_;
  }

  const T* x_;
  const Weight *weight_, *bias_;
  float mean_, rest_, scale_;
};

}  // namespace kernrt::norm
