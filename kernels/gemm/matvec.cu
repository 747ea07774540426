// 4-bit weights by at most eight tokens, where the time to start and to end counts as much as the bytes.
//
// A CTA takes up to 16 columns, and its warps take turns along the depth. Weights go from memory straight
// into registers: a lane loads one run of two columns, and the same depths of one token. That is not the
// order of depths which the instruction names, but both operands agree. The warps' sums are added in order.
// Columns and tokens that do not exist repeat the last one, and are not stored.
#include "kernels/common/async_copy.cuh"
#include "kernels/common/divisor.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/tensor_core.cuh"
#include "kernels/gemm/elements.cuh"
#include "kernels/gemm/int4.cuh"
#include "kernels/gemm/matvec.h"

namespace kernrt::gemm {
namespace {

constexpr int kMostWarps = 8;
constexpr int kRunsAtOnce = 2, kTurnRuns = 4 * kRunsAtOnce;  // for a lane, and for a warp

template <class T>
struct Column {
  const uint4* runs;
  FactorLine<T> scales;
  FactorLine<int8_t> zeros;

  __device__ Column(const Params& params, int32_t column)
      : runs(reinterpret_cast<const uint4*>(static_cast<const char*>(params.weight.data) +
                                            column * params.weight.line_bytes)),
        scales(params.weight_scale, column * params.weight_scale.row_stride,
               params.weight_scale.block_stride),
        zeros(params.weight_zero, column * params.weight_zero.row_stride, params.weight_zero.block_stride) {}
};

// A lane's run of two columns and of a token. By default it adds nothing.
template <class T>
struct Run {
  uint4 weights[2] = {}, token[4] = {};
  T scales[2] = {};
  int zeros[2] = {};

  __device__ __forceinline__ void load(const Column<T> (&columns)[2], const uint4* token_packs, int32_t run,
                                       int32_t group) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weights[half] = __ldcs(columns[half].runs + run);
      scales[half] = columns[half].scales[group];
      zeros[half] = columns[half].zeros[group];
    }
#pragma unroll
    for (int at = 0; at < 4; ++at) token[at] = token_packs[4 * run + at];
  }

  __device__ __forceinline__ void multiply(float (&sum)[4]) const {
    const uint32_t terms[] = {int4_terms(scales[0], zeros[0]), int4_terms(scales[1], zeros[1])};
    auto word_of = [](const uint4& pack, int at) {
      return at == 0 ? pack.x : at == 1 ? pack.y : at == 2 ? pack.z : pack.w;
    };
#pragma unroll
    for (int slice = 0; slice < 8; ++slice) {
      const int pair = slice % 4, word = slice / 4 * 2;
      uint32_t values[4];
#pragma unroll
      for (int at = 0; at < 4; ++at)
        values[at] = dequantize_pair<T>(word_of(weights[at % 2], word + at / 2), pair, terms[at % 2]);
      multiply_add<T>(sum, values, word_of(token[pair], word), word_of(token[pair], word + 1));
    }
  }
};

template <class T, int kCtasPerSm>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, kCtasPerSm)
    matvec(const __grid_constant__ Params params, const __grid_constant__ MatvecConfig config,
           const __grid_constant__ Divisor group_runs) {
  __shared__ float parts[kMostWarps][kMatvecTokens][kMatvecColumns + 4];
  const int lane = lane_id(), warp = warp_id(), cta = blockIdx.x;
  const int32_t first_column = cta * config.columns + lesser(cta, config.wider_ctas);
  const int32_t last_column = first_column + config.columns - (cta >= config.wider_ctas),
                runs = params.depth / kInt4Run;
  const Column<T> columns[] = {{params, lesser(first_column + lane / 4, last_column)},
                               {params, lesser(first_column + lane / 4 + 8, last_column)}};
  const auto* token_packs = reinterpret_cast<const uint4*>(
      static_cast<const char*>(params.x.data) + lesser(lane / 4, params.tokens - 1) * params.x.line_bytes);

  // L2 stays coherent with what the predecessor writes later.
  if (kLaunchesEarly && cta < config.early_ctas) {
    const Column<T> own = lane % 2 ? columns[1] : columns[0];
#pragma unroll 1
    for (int32_t at = (2 * warp + lane / 2 % 2) * kPrefetchBytes; at < config.early_bytes;
         at += 2 * config.warps * kPrefetchBytes)
      prefetch(reinterpret_cast<const char*>(own.runs) + at);
    const int32_t group = group_runs.quotient(lesser(warp * kTurnRuns, runs - 1));
    // Not what all columns share: every CTA would queue at one line.
    if (lane / 2 % 2 == 0 && params.weight_scale.row_stride != 0) prefetch(&own.scales[group]);
    if (lane / 2 % 2 == 1 && params.weight_zero.row_stride != 0) prefetch(&own.zeros[group]);
  }
  wait_for_predecessor();

  // The first threads each store a result.
  const int32_t token = threadIdx.x / kMatvecColumns, column = first_column + threadIdx.x % kMatvecColumns;
  const bool stores = token < params.tokens && column <= last_column;
  const uint32_t bias_bits = stores ? load_bias_bits(params.bias, 0, column) : 0;

  float sum[4] = {};
  int32_t first = warp * kTurnRuns;
#pragma unroll 1
  for (; first + kTurnRuns <= runs; first += config.warps * kTurnRuns) {
    Run<T> held[kRunsAtOnce];
#pragma unroll
    for (int at = 0; at < kRunsAtOnce; ++at) {
      const int32_t run = first + 4 * at + lane % 4;
      held[at].load(columns, token_packs, run, group_runs.quotient(run));
    }
#pragma unroll
    for (const Run<T>& each : held) each.multiply(sum);
  }
#pragma unroll 1
  for (; first < runs; first += 4) {
    Run<T> last;
    if (const int32_t run = first + lane % 4; run < runs)
      last.load(columns, token_packs, run, group_runs.quotient(run));
    last.multiply(sum);
  }

#pragma unroll
  for (int at = 0; at < 4; ++at) parts[warp][lane % 4 * 2 + at % 2][at / 2 * 8 + lane / 4] = sum[at];
  __syncthreads();
  if (!stores) return;
  float total = 0.f;
#pragma unroll
  for (int part = 0; part < kMostWarps; ++part) {
    if (part < config.warps) total += parts[part][token][threadIdx.x % kMatvecColumns];
  }
  store_result(params, 0, token, column, finish(total, params.alpha, 1.f, bias_of(params.bias, bias_bits)));
}

}  // namespace

void run_matvec(const Params& params, const MatvecConfig& config, const Stream& stream) {
  dispatch_16bit(static_cast<DType>(params.x.element), [&]<class T>() {
    const LaunchShape shape{.grid = config.ctas, .block = config.warps * kWarpSize};
    const Divisor group_runs(params.group_size / kInt4Run);
    config.ctas_per_sm == 2 ? launch<matvec<T, 2>>(shape, stream, params, config, group_runs)
                            : launch<matvec<T, 3>>(shape, stream, params, config, group_runs);
  });
}

}  // namespace kernrt::gemm
