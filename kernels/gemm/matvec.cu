// A product with at most eight tokens, where the time to start and to end counts as much as the bytes.
//
// A CTA takes 16 columns, and its warps take turns along the depth. Weights go from memory straight into the
// tensor cores' registers: a lane loads 16 bytes of two columns, and the same depths of one token. That is
// not the order of depths which the instruction names, but both operands agree. The warps' sums are added in
// order.
#include "kernels/common/async_copy.cuh"
#include "kernels/common/divisor.h"
#include "kernels/common/global_access.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/tensor_core.cuh"
#include "kernels/gemm/elements.cuh"
#include "kernels/gemm/int4.cuh"
#include "kernels/gemm/matvec.h"

namespace kernrt::gemm {
namespace {

constexpr int kMostWarps = 8;
constexpr int kPackBytes = 16, kStepBytes = 4 * kPackBytes;  // of a row, for a lane and for a warp

struct alignas(kPackBytes) Pack {
  uint32_t words[4];
};

// A lane's rows. One that does not exist repeats the last column, or is a token of zeros.
struct Rows {
  int32_t columns[2];
  const char *weights[2], *token;
  bool has_token;
};

// What a lane holds of one step: `kTokenPacks` of x go with a pack of each column.
template <int kTokenPacks>
struct Step {
  Pack weights[2], token[kTokenPacks];

  __device__ __forceinline__ void load(const Rows& rows, int32_t offset, bool exists) {
    *this = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (exists) load_once(weights[half].words, rows.weights[half] + offset);
    }
#pragma unroll
    for (int at = 0; at < kTokenPacks; ++at) {
      if (exists && rows.has_token)
        token[at] = reinterpret_cast<const Pack*>(rows.token + offset * kTokenPacks)[at];
    }
  }
};

// In place of absent factors.
__device__ const float kOne = 1.f;
__device__ const int8_t kZeroPoint = kDefaultZeroPoint;

// One row's factors, by block. suits_matvec bounds their stride.
template <class T>
class ScaleRow {
 public:
  __device__ ScaleRow(const Factors& factors, int32_t row)
      : first_(static_cast<const T*>(factors.data) + factors.offset(0, row)), stride_(factors.block_stride) {}
  __device__ ScaleRow(const Factors& factors, int32_t row, const T& absent) : ScaleRow(factors, row) {
    if (!factors) first_ = &absent;
  }

  __device__ T operator[](int32_t block) const { return first_[int64_t{block} * stride_]; }

 private:
  const T* first_;
  int32_t stride_;
};

// A product loads a turn of kSteps steps from `offset` on, all at once, and then multiplies them.
template <class T>
struct Plain {
  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;
  static constexpr int kSteps = 4;
  Step<1> steps[kSteps];

  __device__ Plain(const Params&, const Rows&, const Divisor&) {}
  __device__ void load_scales(int, int32_t, bool) {}

  __device__ __forceinline__ void multiply(Sum (&sum)[4]) const {
#pragma unroll
    for (int at = 0; at < 4 * kSteps; at += 2) {
      const Step<1>& step = steps[at / 4];
      const uint32_t *low = step.weights[0].words + at % 4, *high = step.weights[1].words + at % 4,
                     *token = step.token[0].words + at % 4;
      if constexpr (std::is_same_v<T, int8_t>) {
        multiply_add_int8(sum, {low[0], high[0], low[1], high[1]}, token[0], token[1]);
      } else {
        multiply_add<T>(sum, {low[0], high[0], low[1], high[1]}, token[0], token[1]);
      }
    }
  }
};

// Widened exactly to fp16. Two steps are a block.
template <class X, class Weight>
struct Fp8 {
  using Sum = float;
  static constexpr int kSteps = 4;
  Step<1> steps[kSteps];
  float column_scales[kSteps / 2], token_scales[kSteps / 2][2];

  const ScaleRow<float> of_columns, of_tokens[2];
  const int32_t blocks;  // that have scales

  __device__ Fp8(const Params& params, const Rows& rows, const Divisor&)
      : of_columns(params.weight_scale, rows.columns[0], kOne),
        of_tokens{{params.x_scale, lesser(lane_id() % 4 * 2, params.tokens - 1), kOne},
                  {params.x_scale, lesser(lane_id() % 4 * 2 + 1, params.tokens - 1), kOne}},
        blocks(params.blocked ? ceil_div(params.depth, kBlock) : 0) {}

  __device__ __forceinline__ void load_scales(int step, int32_t offset, bool) {
    if (step % 2) return;
    const int32_t block = offset / kBlock;
    column_scales[step / 2] = token_scales[step / 2][0] = token_scales[step / 2][1] = 1.f;
    if (block >= blocks) return;
    column_scales[step / 2] = of_columns[block];
#pragma unroll
    for (int at = 0; at < 2; ++at) token_scales[step / 2][at] = of_tokens[at][block];
  }

  __device__ __forceinline__ void multiply(Sum (&sum)[4]) const {
#pragma unroll
    for (int block = 0; block < kSteps / 2; ++block) {
      float part[4] = {};
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const Step<1>& step = steps[2 * block + at / 4];
        const uint2 low = widen_quad<Half, Weight>(step.weights[0].words[at % 4]),
                    high = widen_quad<Half, Weight>(step.weights[1].words[at % 4]);
        const uint2 token = widen_quad<Half, X>(step.token[0].words[at % 4]);
        multiply_add<Half>(part, {low.x, high.x, low.y, high.y}, token.x, token.y);
      }
#pragma unroll
      for (int at = 0; at < 4; ++at)
        sum[at] = fmaf(part[at], token_scales[block][at % 2] * column_scales[block], sum[at]);
    }
  }
};

// A lane's pack is one run, so it has one scale.
template <class T>
struct Int4 {
  using Sum = float;
  static constexpr int kSteps = 2;
  Step<4> steps[kSteps];
  T scales[kSteps][2];
  int zeros[kSteps][2];

  const ScaleRow<T> scale_rows[2];
  const ScaleRow<int8_t> zero_rows[2];
  const Divisor& group_size;

  __device__ Int4(const Params& params, const Rows& rows, const Divisor& group_size)
      : scale_rows{{params.weight_scale, rows.columns[0]}, {params.weight_scale, rows.columns[1]}},
        zero_rows{{params.weight_zero, rows.columns[0], kZeroPoint},
                  {params.weight_zero, rows.columns[1], kZeroPoint}},
        group_size(group_size) {}

  __device__ __forceinline__ void load_scales(int step, int32_t offset, bool exists) {
    const int32_t group = exists ? group_size.quotient(2 * offset) : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales[step][half] = exists ? scale_rows[half][group] : T{};
      zeros[step][half] = zero_rows[half][group];
    }
  }

  __device__ __forceinline__ void multiply(Sum (&sum)[4]) const {
#pragma unroll
    for (int at = 0; at < kSteps; ++at) {
      const uint32_t terms[] = {int4_terms(scales[at][0], zeros[at][0]),
                                int4_terms(scales[at][1], zeros[at][1])};
#pragma unroll
      for (int slice = 0; slice < 8; ++slice) {
        const int pair = slice % 4, word = slice / 4 * 2;
        uint32_t weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          weights[i] = dequantize_pair<T>(steps[at].weights[i % 2].words[word + i / 2], pair, terms[i % 2]);
        multiply_add<T>(sum, weights, steps[at].token[pair].words[word],
                        steps[at].token[pair].words[word + 1]);
      }
    }
  }
};

// L2 stays coherent with what the predecessor writes later.
__device__ __forceinline__ void prefetch_columns(const Params& params, const MatvecConfig& config) {
  const int32_t column = blockIdx.x * kMatvecColumns + threadIdx.x % kMatvecColumns,
                part = threadIdx.x / kMatvecColumns;
  if (blockIdx.x >= config.early_ctas || column >= params.columns) return;
  const char* row = static_cast<const char*>(params.weight.data) + column * params.weight.line_bytes;
  if (part == 0 && config.early_bytes > 0) prefetch_bytes(row, config.early_bytes);
  const Factors& factors = part % 2 ? params.weight_zero : params.weight_scale;
  if (part < 2 && factors)
    prefetch(static_cast<const char*>(factors.data) +
             factors.offset(0, column) * bits_of(factors.element) / 8);
}

template <class Product>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 3)
    matvec(const __grid_constant__ Params params, const __grid_constant__ MatvecConfig config,
           int32_t row_bytes, const __grid_constant__ Divisor group_size) {
  using Sum = Product::Sum;
  constexpr int kTurnBytes = Product::kSteps * kStepBytes;
  __shared__ Sum parts[kMostWarps][kMatvecTokens][kMatvecColumns + 4];
  const int lane = lane_id(), warp = warp_id();
  const int32_t first_column = blockIdx.x * kMatvecColumns;
  Rows rows{.token = static_cast<const char*>(params.x.data) + lane / 4 * params.x.line_bytes,
            .has_token = lane / 4 < params.tokens};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    rows.columns[half] = lesser(first_column + 8 * half + lane / 4, params.columns - 1);
    rows.weights[half] =
        static_cast<const char*>(params.weight.data) + rows.columns[half] * params.weight.line_bytes;
  }
  Product product(params, rows, group_size);
  if constexpr (kLaunchesEarly) prefetch_columns(params, config);
  wait_for_predecessor();

  // The first threads each store a result.
  const int32_t token = threadIdx.x / kMatvecColumns, column = first_column + threadIdx.x % kMatvecColumns;
  const bool stores = token < params.tokens && column < params.columns;
  auto scale_of = [&](const Factors& scales, bool applies, int32_t row) {
    return stores && applies ? static_cast<const float*>(scales.data)[scales.offset(0, row)] : 1.f;
  };
  const float token_scale = scale_of(params.x_scale, params.scales_tokens_last(), token);
  const float column_scale = scale_of(params.weight_scale, params.scales_columns_last(), column);
  const uint32_t bias_bits = stores ? load_bias_bits(params.bias, 0, column) : 0;

  Sum sum[4] = {};
#pragma unroll 1
  for (int32_t first = warp * kTurnBytes; first < row_bytes; first += config.warps * kTurnBytes) {
#pragma unroll
    for (int step = 0; step < Product::kSteps; ++step) {
      const int32_t offset = first + step * kStepBytes + lane % 4 * kPackBytes;
      product.steps[step].load(rows, offset, offset < row_bytes);
      product.load_scales(step, offset, offset < row_bytes);
    }
    product.multiply(sum);
  }

#pragma unroll
  for (int at = 0; at < 4; ++at) parts[warp][lane % 4 * 2 + at % 2][at / 2 * 8 + lane / 4] = sum[at];
  __syncthreads();
  if (!stores) return;
  Sum total = 0;
#pragma unroll
  for (int part = 0; part < kMostWarps; ++part) {
    if (part < config.warps) total += parts[part][token][threadIdx.x % kMatvecColumns];
  }
  if (std::is_integral_v<Sum> && params.out.element == Element::kInt32) {
    static_cast<Sum*>(params.out.data)[params.out.offset(0, token, 0) + column] = total;
  } else {
    store_result(params, 0, token, column,
                 finish(static_cast<float>(total), params.alpha * token_scale, column_scale,
                        bias_of(params.bias, bias_bits)));
  }
}

}  // namespace

void run_matvec(const Params& params, const MatvecConfig& config, const Stream& stream) {
  auto launch_as = [&]<class Product>() {
    launch<matvec<Product>>(
        {.grid = ceil_div(params.columns, kMatvecColumns), .block = config.warps * kWarpSize}, stream, params,
        config, static_cast<int32_t>(weight_row_bytes(params)), Divisor(greater(params.group_size, 1)));
  };
  const auto x = static_cast<DType>(params.x.element);
  if (params.x.element == Element::kInt8) return launch_as.operator()<Plain<int8_t>>();
  if (is_fp8(params.x.element)) {
    return dispatch_fp8(x, [&]<class X>() {
      dispatch_fp8(static_cast<DType>(params.weight.element),
                   [&]<class Weight>() { launch_as.operator()<Fp8<X, Weight>>(); });
    });
  }
  dispatch_16bit(x, [&]<class T>() {
    params.weight.element == Element::kInt4 ? launch_as.operator()<Int4<T>>()
                                            : launch_as.operator()<Plain<T>>();
  });
}

}  // namespace kernrt::gemm
