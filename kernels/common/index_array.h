// A strided array of int32 or int64 values whose width is known only at run time.
#pragma once

#include "kernels/common/portable.h"

namespace kernrt {

// A GPU kernel that reads before its predecessor has ended must leave no stale line in L1.
enum class Via { kL1, kL2 };

template <Via kVia, class T>
KERNRT_HD T read(const T* address) {
#ifdef __CUDA_ARCH__
  if constexpr (kVia == Via::kL2) return __ldcg(address);
#endif
  return *address;
}

struct IndexArray {
  const void* data = nullptr;
  int64_t stride = 0;  // of the last axis, in elements
  bool wide = false;   // int64

  KERNRT_HD explicit operator bool() const { return data != nullptr; }

  template <Via kVia = Via::kL1>
  KERNRT_HD int64_t at_offset(int64_t offset) const {
    return wide ? read<kVia>(static_cast<const int64_t*>(data) + offset)
                : read<kVia>(static_cast<const int32_t*>(data) + offset);
  }

  KERNRT_HD int64_t operator[](int64_t index) const { return at_offset(index * stride); }
};

}  // namespace kernrt
