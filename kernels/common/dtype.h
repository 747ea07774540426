// Floating-point storage types, and dispatch on them. Arithmetic is always fp32.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/common/portable.h"

namespace kernrt {

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

KERNRT_HD constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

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

}  // namespace kernrt
