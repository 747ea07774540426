// The three float types, and conversion among them on the host.
#pragma once

#include <dlpack/dlpack.h>

#include <vector>

using Bytes = std::vector<char>;

struct FloatType {
  const char* name;
  const char* safetensors_name;
  DLDataType dtype;

  int64_t bytes() const { return dtype.bits / 8; }
};

inline constexpr FloatType kFloatTypes[] = {{"float32", "F32", {kDLFloat, 32, 1}},
                                            {"bfloat16", "BF16", {kDLBfloat, 16, 1}},
                                            {"float16", "F16", {kDLFloat, 16, 1}}};

// Rounds to nearest even.
Bytes convert(Bytes values, const FloatType& from, const FloatType& to);
