// Every matrix product: out[batch, token, column] from x[batch, token, depth] and weight[matrix, column,
// depth].
//
// `gemm` is the case in which x is a, and weight is the transpose of b.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/index_array.h"

namespace kernrt::gemm {

// The first five are DType's.
enum class Element : int32_t { kFloat32, kFloat16, kBFloat16, kE4M3, kE5M2, kInt8, kInt4, kInt32 };

KERNRT_HD constexpr bool is_fp8(Element element) {
  return element == Element::kE4M3 || element == Element::kE5M2;
}
KERNRT_HD constexpr bool is_16bit(Element element) {
  return element == Element::kFloat16 || element == Element::kBFloat16;
}
KERNRT_HD constexpr int bits_of(Element element) {
  if (element == Element::kFloat32 || element == Element::kInt32) return 32;
  return is_16bit(element) ? 16 : element == Element::kInt4 ? 4 : 8;
}

// FP8 products are summed this far by the tensor cores, and then in fp32. It is also the side of a scale's
// block.
inline constexpr int kBlock = 128;

// A row of 4-bit weights is made of runs of 32 values in four words. The order within a run is the one in
// which a tensor core's lanes hold them.
inline constexpr int kInt4Run = 32;
KERNRT_HD constexpr int64_t int4_word(int64_t at) { return at / kInt4Run * 4 + at % 8 / 2; }
KERNRT_HD constexpr int int4_shift(int64_t at) {
  return static_cast<int>(4 * (at % kInt4Run / 8) + 16 * (at % 2));
}
inline constexpr int kDefaultZeroPoint = 8;

// Matrices of rows by depth. A line is the dense run: a row, or if `transposed` one depth of every row.
struct Operand {
  const void* data = nullptr;
  Element element = Element::kFloat32;
  bool transposed = false;                   // only 16-bit and fp32
  int64_t matrix_bytes = 0, line_bytes = 0;  // strides: any sign, and 0 for an axis of size 1 or a broadcast
};

// A value for each row of each matrix, and for each block of the depth. A stride of 0 broadcasts.
struct Factors {
  const void* data = nullptr;
  Element element = Element::kFloat32;
  int32_t row_shift = 0;                                        // 7 if 128 rows share a value
  int64_t matrix_stride = 0, row_stride = 0, block_stride = 0;  // in elements

  KERNRT_HD explicit operator bool() const { return data != nullptr; }
  KERNRT_HD int64_t offset(int64_t matrix, int64_t row, int64_t block = 0) const {
    return matrix * matrix_stride + (row >> row_shift) * row_stride + block * block_stride;
  }
};

// [batch, token, column], with strides in elements.
template <class Pointer>
struct Result {
  Pointer data = nullptr;
  Element element = Element::kFloat32;
  int64_t batch_stride = 0, token_stride = 0, column_stride = 1;

  KERNRT_HD int64_t offset(int64_t batch, int64_t token, int64_t column) const {
    return batch * batch_stride + token * token_stride + column * column_stride;
  }
};

struct Bytes {
  const void* data = nullptr;
  int64_t count = 0;
};

// What a test or a sweep forces. Zero leaves the choice to `choose`.
struct Overrides {
  int32_t portable = 0;  // 1 for the kernels of other GPUs, on Hopper too
  int32_t matvec = 0;    // 1 for that kernel, wherever it can run
  int32_t tile = 0;      // counts the tile shapes of the kernel that runs, from 1
  int32_t width = 0, split = 0, sharing = 0, ctas = 0;  // as in HopperConfig; sharing counts from 1
};

// The sum over the depth is of
//   x * weight, in fp32, for 16-bit and fp32 operands of one type, and for either FP8 type by either;
//   x * weight, in int32, for int8;
//   a block's own sum times x_scale * weight_scale, by one fma, if FP8 is `blocked`;
//   x * ((weight - weight_zero) * weight_scale, rounded to x's type), in fp32, for int4.
// Then out = finish(...) below, with 1 for a scale that is absent or already applied, and beta * c is added
// by one more fma. An int32 out is the sum itself.
struct Params {
  Operand x, weight;
  Result<void*> out;      // 16-bit or fp32, or int32 from int8; its columns are dense
  Result<const void*> c;  // 16-bit or fp32; absent if beta is 0. It may be `out`
  int32_t batches = 1, tokens = 0, columns = 0, depth = 0;

  Factors x_scale;       // fp32; only with 8-bit operands
  Factors weight_scale;  // fp32 with 8-bit operands. With int4 it has x's type, and is never absent
  Factors weight_zero;   // int8; only with int4
  Factors bias;          // 16-bit or fp32; a column is its row
  bool blocked = false;
  int32_t group_size = 0;  // of int4's scales and zero points: a multiple of kInt4Run, as the depth is
  float alpha = 1.f, beta = 0.f;

  // Without `indptr`, batch b takes matrix b of the weight and of its factors. With it there is one batch,
  // cut into groups of tokens, and group g takes matrix weight_indices[g], or g.
  IndexArray indptr, weight_indices;
  int32_t groups = 0, matrices = 1;
  // In all groups together, where a routing makes them. It only guides the choice of tile.
  int32_t likely_tokens = 0;

  Bytes next_weight;  // of the product that follows. It is only prefetched

  bool batch_invariant = false;
  // `indptr` and `weight_indices` were written before the launch that precedes this one, which is kernrt's.
  // So they can be read while it still runs.
  bool has_settled_groups = false;
  bool leaves_trailing_tokens = false;  // those after the last group, which otherwise get zeros
  Overrides overrides;

  KERNRT_HD bool scales_tokens_last() const { return x_scale && !blocked; }
  KERNRT_HD bool scales_columns_last() const {
    return weight_scale && !blocked && weight.element != Element::kInt4;
  }
};

inline int32_t likely_tokens(const Params& params) {
  return params.likely_tokens > 0 ? params.likely_tokens : params.tokens;
}

// Whether the strides of the scales and zero points, within a matrix, fit 32 bits.
inline bool has_narrow_strides(const Params& params) {
  auto are_narrow = [](const Factors& factors) {
    return factors.row_stride == static_cast<int32_t>(factors.row_stride) &&
           factors.block_stride == static_cast<int32_t>(factors.block_stride);
  };
  return are_narrow(params.x_scale) && are_narrow(params.weight_scale) && are_narrow(params.weight_zero);
}

// `token_scale` is alpha * x_scale.
KERNRT_HD float finish(float sum, float token_scale, float column_scale, float bias) {
  return __builtin_fmaf(sum * token_scale, column_scale, bias);
}

// Any of the sizes may be 0.
void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::gemm
