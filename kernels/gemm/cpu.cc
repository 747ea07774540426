// Matrix products on the CPU, one result at a time.
#include <limits>

#include "kernels/common/simd.h"
#include "kernels/common/thread_pool.h"
#include "kernels/gemm/segments.h"

namespace kernrt::gemm {
namespace {

using simd::Floats;

float read_float(const void* data, Element element, int64_t index) {
  if (element == Element::kInt8) return static_cast<const int8_t*>(data)[index];
  return dispatch_stored(static_cast<DType>(element),
                         [&]<class T>() { return simd::load(static_cast<const T*>(data) + index, 1)[0]; });
}

float factor(const Factors& factors, int64_t matrix, int64_t row, int64_t block = 0) {
  return read_float(factors.data, factors.element, factors.offset(matrix, row, block));
}

const char* line_of(const Operand& operand, int64_t matrix, int64_t line) {
  return static_cast<const char*>(operand.data) + matrix * operand.matrix_bytes + line * operand.line_bytes;
}

Floats read_lanes(const Operand& operand, int64_t matrix, int64_t row, int64_t at, int64_t count) {
  Floats values{};
  if (operand.transposed) {
    for (int lane = 0; lane < count; ++lane)
      values[lane] = read_float(line_of(operand, matrix, at + lane), operand.element, row);
    return values;
  }
  return dispatch_stored(static_cast<DType>(operand.element), [&]<class T>() {
    return simd::load(reinterpret_cast<const T*>(line_of(operand, matrix, row)) + at, count);
  });
}

Floats read_int4_lanes(const Params& params, int64_t matrix, int64_t column, int64_t at) {
  const auto* words = reinterpret_cast<const uint32_t*>(line_of(params.weight, matrix, column));
  const int64_t group = at / params.group_size;
  const float zero =
      params.weight_zero ? factor(params.weight_zero, matrix, column, group) : kDefaultZeroPoint;
  Floats values;
  for (int lane = 0; lane < simd::kLanes; ++lane)
    values[lane] = words[int4_word(at + lane)] >> int4_shift(at + lane) & 15;
  values = (values - zero) * factor(params.weight_scale, matrix, column, group);
  return dispatch_16bit(static_cast<DType>(params.x.element), [&]<class T>() {
    T rounded[simd::kLanes];
    simd::store(rounded, values);
    return simd::load(rounded);
  });
}

int32_t integer_sum(const Params& params, const Segment& segment, int64_t token, int64_t column) {
  const auto* x = reinterpret_cast<const int8_t*>(line_of(params.x, segment.batch, token));
  const auto* weight = reinterpret_cast<const int8_t*>(line_of(params.weight, segment.matrix, column));
  uint32_t sum = 0;
  for (int64_t at = 0; at < params.depth; ++at) sum += x[at] * weight[at];
  return static_cast<int32_t>(sum);
}

float float_sum(const Params& params, const Segment& segment, int64_t token, int64_t column) {
  if (params.x.element == Element::kInt8) return integer_sum(params, segment, token, column);
  float sum = 0;
  for (int64_t first = 0; first < params.depth; first += kBlock) {
    Floats lanes{};
    simd::for_each_vector(lesser<int64_t>(kBlock, params.depth - first), [&](int64_t start, int count) {
      const int64_t at = first + start;
      lanes += read_lanes(params.x, segment.batch, token, at, count) *
               (params.weight.element == Element::kInt4
                    ? read_int4_lanes(params, segment.matrix, column, at)
                    : read_lanes(params.weight, segment.matrix, column, at, count));
    });
    float scale = 1;
    if (params.blocked && params.x_scale)
      scale = factor(params.x_scale, segment.batch, token, first / kBlock);
    if (params.blocked && params.weight_scale)
      scale *= factor(params.weight_scale, segment.matrix, column, first / kBlock);
    sum = __builtin_fmaf(simd::horizontal_sum(lanes), scale, sum);
  }
  return sum;
}

float result(const Params& params, const Segment& segment, int64_t token, int64_t column) {
  if (segment.matrix < 0) return segment.matrix == kPadding ? 0 : std::numeric_limits<float>::quiet_NaN();
  const float value =
      finish(float_sum(params, segment, token, column),
             params.alpha * (params.scales_tokens_last() ? factor(params.x_scale, segment.batch, token) : 1),
             params.scales_columns_last() ? factor(params.weight_scale, segment.matrix, column) : 1,
             params.bias ? factor(params.bias, segment.matrix, column) : 0);
  if (!params.c.data) return value;
  const float c = read_float(params.c.data, params.c.element, params.c.offset(segment.batch, token, column));
  return __builtin_fmaf(params.beta, c, value);
}

void write_result(const Params& params, const Segment& segment, int64_t token, int64_t column) {
  const int64_t offset = params.out.offset(segment.batch, token, column);
  if (params.out.element == Element::kInt32) {
    static_cast<int32_t*>(params.out.data)[offset] = segment.matrix >= 0
                                                         ? integer_sum(params, segment, token, column)
                                                     : segment.matrix == kPadding ? 0
                                                                                  : -1;
    return;
  }
  dispatch_float(static_cast<DType>(params.out.element), [&]<class T>() {
    simd::store(static_cast<T*>(params.out.data) + offset,
                simd::splat(result(params, segment, token, column)), 1);
  });
}

}  // namespace

void run_cpu(const Params& params) {
  for (int32_t index = 0; index < segment_count(params); ++index) {
    const Segment segment = segment_at(params, index);
    const int64_t results = int64_t{segment.tokens} * params.columns;
    parallel_for(results, grain_for_rows_of(params.depth), [&](int64_t begin, int64_t end) {
      simd::vectorised([&] {
        for (int64_t at = begin; at < end; ++at)
          write_result(params, segment, segment.first_token + at % segment.tokens, at / segment.tokens);
      });
    });
  }
}

}  // namespace kernrt::gemm
