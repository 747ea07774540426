// A score whose products and sums with scalars are put off, and then cost one instruction in all.
//
// The compiler may not reassociate floats, so `cap * tanh(score / cap)` would take four multiplications of
// every score. Here the factors meet each other instead, once for a row.
#pragma once

#include "kernels/attention/variant_scope.h"

namespace kernrt::attention::variant_scope {

struct Affine {
  float value, factor = 1.f, term = 0.f;
  bool has_term = false;  // known when compiling, unlike a term of 0 times a scalar

  KERNRT_HD operator float() const { return has_term ? fmaf(value, factor, term) : value * factor; }
};

template <class T>
concept Number = std::is_arithmetic_v<T>;

KERNRT_HD Affine operator*(Affine x, Number auto by) {
  return {x.value, x.factor * float(by), x.term * float(by), x.has_term};
}
KERNRT_HD Affine operator/(Affine x, Number auto by) {
  return {x.value, x.factor / float(by), x.term / float(by), x.has_term};
}
KERNRT_HD Affine operator+(Affine x, Number auto term) {
  return {x.value, x.factor, x.has_term ? x.term + float(term) : float(term), true};
}
KERNRT_HD Affine operator-(Affine x) { return x * -1.f; }
KERNRT_HD Affine operator*(Number auto by, Affine x) { return x * by; }
KERNRT_HD Affine operator+(Number auto term, Affine x) { return x + term; }
KERNRT_HD Affine operator-(Affine x, Number auto term) { return x + -float(term); }
KERNRT_HD Affine operator-(Number auto term, Affine x) { return -x + term; }

#ifdef __CUDA_ARCH__
KERNRT_HD Affine sigmoid(Affine x) { return {logistic_of_exponent(x * kSigmoidExponent)}; }
KERNRT_HD Affine tanh(Affine x) { return 1.f - 2.f * Affine{logistic_of_exponent(x * kTanhExponent)}; }
#endif

}  // namespace kernrt::attention::variant_scope
