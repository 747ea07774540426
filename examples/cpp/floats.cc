#include "floats.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace {

template <class Type>
Type load(const void* from) {
  Type value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

float widen(const char* from, DLDataType dtype) {
  if (dtype.bits == 32) return load<float>(from);
  const uint32_t half = load<uint16_t>(from), upper = half << 16;
  if (dtype.code == kDLBfloat) return load<float>(&upper);
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? std::ldexp(fraction, -24)
                                     : std::ldexp(1024 + fraction, exponent - 25);
  return half >> 15 ? -size : size;
}

uint16_t narrow(float value, DLDataType dtype) {
  if (std::isnan(value)) return 0x7fff;
  const uint32_t bits = load<uint32_t>(&value);
  if (dtype.code == kDLBfloat) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  // A carry out of the fraction goes into the exponent, so 65,536 comes out as infinity.
  const float size = std::min(std::fabs(value), 65536.f);
  const int exponent = std::ilogb(std::max(size, 0x1p-14f));
  return (bits >> 31 << 15) + ((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent));
}

}  // namespace

Bytes convert(Bytes values, const FloatType& from, const FloatType& to) {
  if (from.dtype.code == to.dtype.code && from.dtype.bits == to.dtype.bits) return values;
  const size_t count = values.size() / from.bytes();
  Bytes result(count * to.bytes());
  for (size_t at = 0; at < count; ++at) {
    const float value = widen(&values[at * from.bytes()], from.dtype);
    if (to.bytes() == 4) {
      std::memcpy(&result[4 * at], &value, 4);
    } else {
      const uint16_t half = narrow(value, to.dtype);
      std::memcpy(&result[2 * at], &half, 2);
    }
  }
  return result;
}
