// The gated activations, for both devices. `Math` has the type `Real`, a float or a vector of them, and its
// operations. Sums of products are spelled out, so that every GPU kernel rounds them alike.
#pragma once

#include "kernels/activation/params.h"

namespace kernrt::activation {

template <class Math, class Real = typename Math::Real>
KERNRT_HD Real times_sigmoid(Real x, Real argument) {
  return Math::divide(x, 1.f + Math::exp(-argument));
}

// The normal distribution's tail beyond |x| is exp(-x^2 / 2) times a polynomial in t = 1 / (1 + 5 |x| / 16).
// This one is a minimax fit for |x| up to 14, within 2.3e-7 of the tail, where 1 + erf would cancel.
template <class Math, class Real = typename Math::Real>
KERNRT_HD Real normal_cdf(Real x) {
  constexpr float kFit[] = {0.0352609865f, -0.135510951f, 0.139831826f, -0.00401531346f,
                            0.10511943f,   0.109762631f,  0.124888115f, 0.12466339f};
  const Real zero = Math::of(0.f), one = Math::of(1.f);
  const Real t = Math::divide(one, Math::fma(Math::abs(x), Math::of(0.3125f), one));
  Real series = Math::of(kFit[0]);
  for (int term = 1; term < 8; ++term) series = Math::fma(series, t, Math::of(kFit[term]));
  return Math::fma(series * (x > 0.f ? -t : t), Math::exp(x * x * -0.5f), x > 0.f ? one : zero);
}

template <Function kFunction, class Math, class Real = typename Math::Real>
KERNRT_HD Real gated(Real gate, Real up, const GateInput& input) {
  if constexpr (kFunction == Function::kSilu) {
    return times_sigmoid<Math>(gate, gate) * up;
  } else if constexpr (kFunction == Function::kGelu) {
    return gate * normal_cdf<Math>(gate) * up;
  } else if constexpr (kFunction == Function::kGeluTanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel.
    constexpr float kLinear = 1.5957691216057308, kCubic = 1.5957691216057308 * 0.044715;
    return times_sigmoid<Math>(gate, gate * Math::fma(gate * gate, Math::of(kCubic), Math::of(kLinear))) * up;
  } else {
    const Real limit = Math::of(input.limit), limited = Math::min(gate, limit);
    return times_sigmoid<Math>(limited, limited * input.alpha) *
           (Math::max(Math::min(up, limit), -limit) + 1.f);
  }
}

}  // namespace kernrt::activation
