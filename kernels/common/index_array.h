// A strided array of int32 or int64 values whose width is known only at run time.
#pragma once

#include "kernels/common/portable.h"

namespace kernrt {

struct IndexArray {
  const void* data = nullptr;
  int64_t stride = 0;  // of the last axis, in elements
  bool wide = false;   // int64

  KERNRT_HD explicit operator bool() const { return data != nullptr; }

  KERNRT_HD int64_t at_offset(int64_t offset) const {
    return wide ? static_cast<const int64_t*>(data)[offset] : static_cast<const int32_t*>(data)[offset];
  }

  KERNRT_HD int64_t operator[](int64_t index) const { return at_offset(index * stride); }
};

}  // namespace kernrt
