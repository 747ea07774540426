// An array seen as numbered rows, whatever its leading axes and their strides.
#pragma once

#include "kernels/common/divisor.h"

namespace kernrt {

// The widest access that a GPU thread can make.
inline constexpr int kPackBytes = 16;

// Rows are numbered in C order, below 2^31. Axes that one stride can span count as one, so a dense array
// has only the outer axis, and finding a row takes no division.
struct Rows {
  static constexpr int kMaxInnerAxes = 7;

  char* data = nullptr;
  int64_t outer_stride = 0;  // strides are in bytes
  int inner_axes = 0;        // innermost first
  Divisor sizes[kMaxInnerAxes];
  int64_t strides[kMaxInnerAxes];

  KERNRT_HD explicit operator bool() const { return data != nullptr; }

  template <class T>
  KERNRT_HD T* at(int32_t row) const {
    int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0; axis < inner_axes; ++axis) {
      offset += sizes[axis].remainder(row) * strides[axis];
      row = sizes[axis].quotient(row);
    }
    return reinterpret_cast<T*>(data + offset + row * outer_stride);
  }
};

// One integer a row, of a type known only at run time.
struct IntegerRows {
  enum class Type { kInt32, kUInt32, k64Bit };

  Rows rows;
  Type type = Type::kInt32;

  KERNRT_HD int64_t operator[](int32_t row) const {
    const void* value = rows.at<const void>(row);
    if (type == Type::k64Bit) return *static_cast<const int64_t*>(value);
    const int32_t narrow = *static_cast<const int32_t*>(value);
    return type == Type::kInt32 ? int64_t{narrow} : int64_t{static_cast<uint32_t>(narrow)};
  }
};

// The heads of each token: [..., heads, dim].
struct Heads {
  Rows tokens;
  int64_t head_stride = 0;  // in elements

  template <class T>
  KERNRT_HD T* at(int32_t token, int32_t head) const {
    return tokens.at<T>(token) + head * head_stride;
  }
};

}  // namespace kernrt
