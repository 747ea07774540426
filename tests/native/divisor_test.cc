// Divisor against the built-in division, where a multiplier's error shows first: beside the greatest
// multiples.
#include "kernels/common/divisor.h"

#include <random>

#include "tests/native/expect.h"

int main() {
  std::mt19937 generator;
  auto check = [&](int64_t value) {
    if (value < 1 || value > INT32_MAX) return;
    const kernrt::Divisor divisor(static_cast<int32_t>(value));
    const int64_t top = INT32_MAX / value * value, any = generator() >> 1;
    for (int64_t dividend : {int64_t{0}, value - 1, value, top - 1, top, int64_t{INT32_MAX}, any}) {
      EXPECT(divisor.quotient(static_cast<int32_t>(dividend)) == dividend / value);
      EXPECT(divisor.remainder(static_cast<int32_t>(dividend)) == dividend % value);
    }
  };
  for (int value = 1; value <= 100000; ++value) {
    check(value);
    check(generator() >> 1);
  }
  for (int shift = 0; shift <= 31; ++shift) {
    for (int offset = -2; offset <= 2; ++offset) check((int64_t{1} << shift) + offset);
  }
  EXPECT(kernrt::Divisor().quotient(INT32_MAX) == INT32_MAX);
}
