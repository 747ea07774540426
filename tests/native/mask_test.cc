// The GPU reads a mask 32 keys at a time. Each row is an allocation of its own, for the sanitizer.
#include <random>
#include <vector>

#include "kernels/attention/scoring.h"
#include "tests/native/expect.h"

using namespace kernrt;
using namespace kernrt::attention;

int main() {
  std::mt19937 generator;
  for (const bool packed : {false, true}) {
    for (int32_t width = 1; width <= 80; ++width) {
      std::vector<uint8_t> row(packed ? ceil_div(width, 8) : width);
      for (uint8_t& byte : row) byte = generator() % (packed ? 256 : 2);
      const Mask mask{row.data(), 0, width, packed};
      // A lane whose keys all lie beyond the row asks for none.
      for (int32_t column = -40; column < width + 130; ++column) {
        for (int32_t count = 0; count <= clamped(width - column, 0, 32); ++count) {
          const uint32_t hidden = mask.hidden_bits(0, column, count);
          for (int32_t at = 0; at < count; ++at) EXPECT((hidden >> at & 1) == mask.hides(0, column + at));
        }
      }
    }
  }
}
