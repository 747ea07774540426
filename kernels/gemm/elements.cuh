// Single elements whose type is known only at run time.
#pragma once

#include "kernels/common/convert.cuh"
#include "kernels/gemm/params.h"

namespace kernrt::gemm {

// For fp32, 16-bit and int8 elements.
__device__ __forceinline__ float load_factor(const Factors& factors, int64_t offset) {
  if (factors.element == Element::kInt8) return static_cast<const int8_t*>(factors.data)[offset];
  return load_float(factors.data, offset, static_cast<DType>(factors.element));
}

// In place of absent factors.
static __device__ const float kAbsentScale = 1.f;
static __device__ const int8_t kAbsentZeroPoint = kDefaultZeroPoint;

// Factors along one axis, at the cost of one instruction an address. See has_narrow_strides.
template <class T>
class FactorLine {
 public:
  __device__ FactorLine(const Factors& factors, int64_t offset, int64_t stride)
      : first_(static_cast<const T*>(factors.data) + offset), stride_(static_cast<int32_t>(stride)) {
    if constexpr (std::is_same_v<T, float>) first_ = factors ? first_ : &kAbsentScale;
    if constexpr (std::is_same_v<T, int8_t>) first_ = factors ? first_ : &kAbsentZeroPoint;
  }

  __device__ const T& operator[](int32_t index) const { return first_[int64_t{index} * stride_]; }

 private:
  const T* first_;
  int32_t stride_;
};

// In two halves, since converting a value waits for its load. An absent bias is 0.
__device__ __forceinline__ uint32_t load_bias_bits(const Factors& bias, int32_t matrix, int32_t column) {
  uint32_t bits = 0;
  const int64_t offset = bias.offset(matrix, column);
  if (bias && bias.element == Element::kFloat32) bits = static_cast<const uint32_t*>(bias.data)[offset];
  if (bias && bias.element != Element::kFloat32) bits = static_cast<const uint16_t*>(bias.data)[offset];
  return bits;
}

__device__ __forceinline__ float bias_of(const Factors& bias, uint32_t bits) {
  if (bias.element == Element::kFloat16) return to_float(Half{static_cast<uint16_t>(bits)});
  return __uint_as_float(bias.element == Element::kFloat32 ? bits : bits << 16);
}

__device__ __forceinline__ float add_scaled_c(const Params& params, int64_t batch, int64_t token,
                                              int64_t column, float value) {
  const Result<const void*>& c = params.c;
  if (!c.data) return value;
  return fmaf(params.beta, load_float(c.data, c.offset(batch, token, column), static_cast<DType>(c.element)),
              value);
}

// Stores `value` itself, in an fp32 or 16-bit out.
__device__ __forceinline__ void store_float(const Result<void*>& out, int64_t offset, float value) {
  if (out.element == Element::kFloat32) {
    static_cast<float*>(out.data)[offset] = value;
  } else {
    static_cast<uint16_t*>(out.data)[offset] = static_cast<uint16_t>(
        out.element == Element::kFloat16 ? pack_pair<Half>(value, 0.f) : pack_pair<BFloat16>(value, 0.f));
  }
}

// Stores value + beta * c, in an fp32 or 16-bit out.
__device__ __forceinline__ void store_result(const Params& params, int64_t batch, int64_t token,
                                             int64_t column, float value) {
  store_float(params.out, params.out.offset(batch, token, 0) + column,
              add_scaled_c(params, batch, token, column, value));
}

}  // namespace kernrt::gemm
