// A borrowed DLTensor that knows its argument's name, with the checks that ops make of it.
#pragma once

#include <dlpack/dlpack.h>

#include <initializer_list>
#include <ostream>
#include <string_view>

#include "kernels/common/dtype.h"
#include "kernels/common/error.h"
#include "kernels/common/index_array.h"

namespace kernrt::ffi {

// Wrappers that print in error messages: `[3, 128]`, `bfloat16`, `cuda:0`.
struct Dims {
  const int64_t* values;
  int count;
};
struct TypeName {
  DLDataType dtype;
};
struct DeviceName {
  DLDevice device;
};
std::ostream& operator<<(std::ostream& out, Dims dims);
std::ostream& operator<<(std::ostream& out, TypeName name);
std::ostream& operator<<(std::ostream& out, DeviceName name);

DLDataType to_dlpack(DType dtype);
inline bool same_type(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

// In an expected shape, an axis of any size.
inline constexpr int64_t kAnySize = -1;

class Tensor {
 public:
  Tensor() = default;
  Tensor(const DLTensor* tensor, const char* name) : tensor_(tensor), name_(name) {}

  // False for an optional argument that was left out.
  explicit operator bool() const { return tensor_ != nullptr; }
  const DLTensor& raw() const { return *tensor_; }
  const char* name() const { return name_; }

  int ndim() const { return tensor_->ndim; }
  Dims shape() const { return {tensor_->shape, tensor_->ndim}; }
  DLDataType dtype() const { return tensor_->dtype; }
  DLDevice device() const { return tensor_->device; }
  int element_bytes() const { return (tensor_->dtype.bits * tensor_->dtype.lanes + 7) / 8; }
  int64_t numel() const;

  // A negative axis counts from the end.
  int64_t size(int axis) const { return tensor_->shape[axis < 0 ? axis + ndim() : axis]; }
  // In elements. Zero for an axis of size 1 or 0, whose stated stride means nothing.
  int64_t stride(int axis) const;

  // The first element, with byte_offset applied. Null if the argument is absent.
  template <class T = void>
  T* data() const {
    if (!tensor_) return nullptr;
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(tensor_->data) + tensor_->byte_offset);
  }

  // Whether every row of the last axis starts at a multiple of `bytes`.
  bool rows_aligned_to(int bytes) const;
  // The bytes that the elements lie in, as offsets from data(); `begin` is negative under negative strides.
  struct Extent {
    int64_t begin, end;
  };
  Extent extent() const;

  // Each of these throws an error that names the argument, what came and what was expected.
  DType float_type() const;
  DType stored_type() const;  // FP8 too
  IndexArray indices() const;
  void expect_type(DType expected) const;
  void expect_type_of(const Tensor& other) const;
  // `axes` describes the expected form, as in "[tokens, heads, dim]".
  void expect_ndim(int expected, const char* axes) const;
  void expect_shape(std::initializer_list<int64_t> expected, const char* axes) const;
  void expect_shape_of(const Tensor& other) const;
  // At least one axis, and a last one of stride 1.
  void expect_dense_rows() const;
  // Row-major with no gaps, so that it can be read as numel() elements.
  void expect_dense() const;
  // A dense 1-D byte array of at least `bytes`, aligned to 16.
  void expect_bytes(int64_t bytes) const;

 private:
  const DLTensor* tensor_ = nullptr;
  const char* name_ = "";
};

inline int64_t Tensor::numel() const {
  int64_t count = 1;
  for (int axis = 0; axis < ndim(); ++axis) count *= size(axis);
  return count;
}

inline int64_t Tensor::stride(int axis) const {
  if (axis < 0) axis += ndim();
  if (size(axis) <= 1) return 0;
  if (tensor_->strides) return tensor_->strides[axis];
  int64_t dense = 1;
  for (int inner = axis + 1; inner < ndim(); ++inner) dense *= size(inner);
  return dense;
}

// True only if the two share an element. It may miss an overlap between views of unlike strides.
bool certainly_overlap(const Tensor& a, const Tensor& b);

// As NumPy and PyTorch have it.
const char* name_of(DType dtype);
// Parses an option that holds such a name.
DType parse_dtype(const char* argument, std::string_view name);
// Parses the `layout` option, and tells whether it is "HND".
bool is_head_major(std::string_view layout);

}  // namespace kernrt::ffi
