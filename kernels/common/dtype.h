// Floating-point storage types, and dispatch on them. Arithmetic is always fp32.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/common/portable.h"

namespace kernrt {

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16, kE4M3, kE5M2 };

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The two FP8 formats. The first has no infinities.
struct E4M3 {
  uint8_t bits;
};

struct E5M2 {
  uint8_t bits;
};

KERNRT_HD constexpr bool is_fp8(DType dtype) { return dtype >= DType::kE4M3; }
KERNRT_HD constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : is_fp8(dtype) ? 1 : 2; }

// Calls `body.template operator()<T>()`, so a caller writes `[&]<class T>() { ... }`.
template <class Body>
decltype(auto) dispatch_16bit(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body.template operator()<Half>();
  return body.template operator()<BFloat16>();
}

template <class Body>
decltype(auto) dispatch_float(DType dtype, Body&& body) {
  if (dtype == DType::kFloat32) return body.template operator()<float>();
  return dispatch_16bit(dtype, body);
}

template <class Body>
decltype(auto) dispatch_fp8(DType dtype, Body&& body) {
  if (dtype == DType::kE4M3) return body.template operator()<E4M3>();
  return body.template operator()<E5M2>();
}

template <class Body>
decltype(auto) dispatch_stored(DType dtype, Body&& body) {
  return is_fp8(dtype) ? dispatch_fp8(dtype, body) : dispatch_float(dtype, body);
}

}  // namespace kernrt
