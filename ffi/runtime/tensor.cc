#include "ffi/runtime/tensor.h"

#include <algorithm>
#include <cstdlib>

namespace kernrt::ffi {
namespace {

constexpr DType kFloatTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
constexpr DType kStoredTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kE4M3,
                                  DType::kE5M2};
constexpr const char* kStoredTypeNames = "float16, bfloat16, float32, float8_e4m3fn or float8_e5m2";

}  // namespace

std::ostream& operator<<(std::ostream& out, Dims dims) {
  out << '[';
  for (int axis = 0; axis < dims.count; ++axis) {
    if (axis > 0) out << ", ";
    dims.values[axis] == kAnySize ? out << "any" : out << dims.values[axis];
  }
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, TypeName name) {
  const int bits = name.dtype.bits;
  switch (name.dtype.code) {
    case kDLInt: out << "int" << bits; break;
    case kDLUInt: out << "uint" << bits; break;
    case kDLFloat: out << "float" << bits; break;
    case kDLBfloat: out << "bfloat" << bits; break;
    case kDLComplex: out << "complex" << bits; break;
    case kDLBool: out << "bool"; break;
    case kDLFloat8_e4m3fn: out << "float8_e4m3fn"; break;
    case kDLFloat8_e5m2: out << "float8_e5m2"; break;
    default: out << "DLPack type " << int{name.dtype.code} << " of " << bits << " bits";
  }
  return name.dtype.lanes == 1 ? out : out << 'x' << name.dtype.lanes;
}

std::ostream& operator<<(std::ostream& out, DeviceName name) {
  if (name.device.device_type == kDLCPU) return out << "cpu";
  if (name.device.device_type == kDLCUDA) return out << "cuda:" << name.device.device_id;
  return out << "DLPack device type " << static_cast<int>(name.device.device_type);
}

DLDataType to_dlpack(DType dtype) {
  if (is_fp8(dtype)) return {dtype == DType::kE4M3 ? kDLFloat8_e4m3fn : kDLFloat8_e5m2, 8, 1};
  return {static_cast<uint8_t>(dtype == DType::kBFloat16 ? kDLBfloat : kDLFloat),
          static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

bool Tensor::rows_aligned_to(int bytes) const {
  if (numel() == 0) return true;
  for (int axis = 0; axis < ndim() - 1; ++axis) {
    if (stride(axis) * element_bytes() % bytes != 0) return false;
  }
  return reinterpret_cast<uintptr_t>(data()) % bytes == 0;
}

Tensor::Extent Tensor::extent() const {
  if (numel() == 0) return {0, 0};
  Extent extent{0, element_bytes()};
  for (int axis = 0; axis < ndim(); ++axis) {
    const int64_t reach = (size(axis) - 1) * stride(axis) * element_bytes();
    (reach < 0 ? extent.begin : extent.end) += reach;
  }
  return extent;
}

DType Tensor::float_type() const {
  for (DType candidate : kFloatTypes) {
    if (same_type(dtype(), to_dlpack(candidate))) return candidate;
  }
  fail(ErrorKind::kType, name_, " has dtype ", TypeName{dtype()}, ", expected float16, bfloat16 or float32");
}

DType Tensor::stored_type() const {
  for (DType candidate : kStoredTypes) {
    if (same_type(dtype(), to_dlpack(candidate))) return candidate;
  }
  fail(ErrorKind::kType, name_, " has dtype ", TypeName{dtype()}, ", expected ", kStoredTypeNames);
}

IndexArray Tensor::indices() const {
  if (!tensor_) return {};
  const bool wide = same_type(dtype(), {kDLInt, 64, 1});
  if (!wide && !same_type(dtype(), {kDLInt, 32, 1})) {
    fail(ErrorKind::kType, name_, " has dtype ", TypeName{dtype()}, ", expected int32 or int64");
  }
  return {data(), ndim() > 0 ? stride(-1) : 0, wide};
}

void Tensor::expect_type(DType expected) const {
  if (same_type(dtype(), to_dlpack(expected))) return;
  fail(ErrorKind::kType, name_, " has dtype ", TypeName{dtype()}, ", expected ",
       TypeName{to_dlpack(expected)});
}

void Tensor::expect_type_of(const Tensor& other) const {
  if (same_type(dtype(), other.dtype())) return;
  fail(ErrorKind::kType, name_, " has dtype ", TypeName{dtype()}, ", expected that of ", other.name_, ", ",
       TypeName{other.dtype()});
}

void Tensor::expect_ndim(int expected, const char* axes) const {
  require(ndim() == expected, name_, " has shape ", shape(), ", expected ", axes);
}

void Tensor::expect_shape(std::initializer_list<int64_t> expected, const char* axes) const {
  const bool matches =
      std::equal(expected.begin(), expected.end(), tensor_->shape, tensor_->shape + ndim(),
                 [](int64_t wanted, int64_t got) { return wanted == kAnySize || wanted == got; });
  require(matches, name_, " has shape ", shape(), ", expected ", axes, " = ",
          Dims{expected.begin(), static_cast<int>(expected.size())});
}

void Tensor::expect_shape_of(const Tensor& other) const {
  const int64_t* wanted = other.tensor_->shape;
  require(std::equal(wanted, wanted + other.ndim(), tensor_->shape, tensor_->shape + ndim()), name_,
          " has shape ", shape(), ", expected that of ", other.name_, ", ", other.shape());
}

void Tensor::expect_dense_rows() const {
  require(ndim() > 0, name_, " has shape [], expected at least one axis");
  require(size(-1) <= 1 || stride(-1) == 1 || numel() == 0, name_, " has stride ", stride(-1),
          " on its last axis, expected 1");
}

void Tensor::expect_dense() const {
  if (numel() == 0) return;
  int64_t dense = 1;
  for (int axis = ndim() - 1; axis >= 0; dense *= size(axis--)) {
    require(size(axis) == 1 || stride(axis) == dense, name_, " has stride ", stride(axis), " on axis ", axis,
            ", expected ", dense, " as in a contiguous array");
  }
}

void Tensor::expect_bytes(int64_t bytes) const {
  if (!same_type(dtype(), {kDLUInt, 8, 1})) {
    fail(ErrorKind::kType, name_, " has dtype ", TypeName{dtype()}, ", expected uint8");
  }
  expect_ndim(1, "[bytes]");
  expect_dense_rows();
  require(size(0) >= bytes, name_, " has ", size(0), " bytes, expected at least ", bytes);
  require(rows_aligned_to(16), name_, " starts at ", data(), ", expected a multiple of 16 bytes");
}

const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"};
  return kNames[static_cast<int>(dtype)];
}

DType parse_dtype(const char* argument, std::string_view name) {
  for (DType candidate : kStoredTypes) {
    if (name == name_of(candidate)) return candidate;
  }
  fail(ErrorKind::kType, argument, " is '", name, "', expected ", kStoredTypeNames);
}

bool is_head_major(std::string_view layout) {
  require(layout == "NHD" || layout == "HND", "layout is '", layout, "', expected 'NHD' or 'HND'");
  return layout == "HND";
}

}  // namespace kernrt::ffi
