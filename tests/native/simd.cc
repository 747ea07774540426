// Checks simd.h in the baseline's instructions and in the best of this CPU.
#include "kernels/common/simd.h"

#include <bit>
#include <cmath>

#include "tests/native/expect.h"

using namespace kernrt;

template <class T>
float widened(int bits) {
  const T stored{static_cast<uint16_t>(bits)};
  return simd::load(&stored, 1)[0];
}

template <class T>
int narrowed(float value) {
  T stored;
  simd::store(&stored, simd::splat(value), 1);
  return stored.bits;
}

template <class T, int kFractionBits, int kBias>
void converts_every_value() {
  constexpr int kInfinity = (2 * kBias + 1) << kFractionBits;
  for (int bits = 0; bits < kInfinity; ++bits) {
    const int exponent = bits >> kFractionBits, fraction = bits % (1 << kFractionBits);
    const float unit = std::ldexp(1.f, greater(exponent, 1) - kBias - kFractionBits);
    const float value = unit * (fraction + (exponent > 0 ? 1 << kFractionBits : 0));
    EXPECT(widened<T>(bits) == value && widened<T>(bits | 0x8000) == -value);
    EXPECT(narrowed<T>(value) == bits && narrowed<T>(-value) == (bits | 0x8000));
    const float tie = value + unit / 2;
    EXPECT(narrowed<T>(std::nextafter(tie, 0.f)) == bits);
    EXPECT(narrowed<T>(tie) == lesser(bits + bits % 2, kInfinity - 1));
    EXPECT(narrowed<T>(std::nextafter(tie, INFINITY)) == lesser(bits + 1, kInfinity - 1));
  }
  EXPECT(widened<T>(kInfinity) == INFINITY && narrowed<T>(-INFINITY) == (0x8000 | (kInfinity - 1)));
  EXPECT(std::isnan(widened<T>(kInfinity + 1)));
  EXPECT(std::isnan(widened<T>(narrowed<T>(std::bit_cast<float>(0xffffffffu)))));
}

void handles_partial_vectors() {
  float row[simd::kLanes] = {1, 2, 3, 4, 5, 6, 7, 8};
  EXPECT(simd::horizontal_sum(simd::load(row, 3, 10.f)) == 56);
  simd::store(row, simd::splat(0.f), 5);
  EXPECT(simd::horizontal_sum(simd::load(row)) == 21 && simd::horizontal_max(simd::load(row)) == 8);
}

void exponentiates() {
  const auto exp = [](float x) { return simd::exp(simd::splat(x))[0]; };
  for (float x = -86.6f; x < 88.7f; x += 0.001f) EXPECT(std::abs(exp(x) / std::exp(double{x}) - 1) < 0x1p-22);
  EXPECT(exp(0.f) == 1.f && exp(-INFINITY) == 0.f && exp(-200.f) == 0.f);
  EXPECT(exp(88.8f) == INFINITY && exp(INFINITY) == INFINITY && std::isnan(exp(NAN)));
}

int main() {
  const auto check = [] {
    converts_every_value<Half, 10, 15>();
    converts_every_value<BFloat16, 7, 127>();
    handles_partial_vectors();
    exponentiates();
  };
  check();
  simd::vectorised(check);
}
