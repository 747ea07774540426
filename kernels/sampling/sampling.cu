// `search` finds the best token of each slice of each row. Where rows have several slices, it leaves these in
// scratch, and `pick` takes the best of them.
#include <numbers>

#include "kernels/common/approximate.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/row_tiling.cuh"
#include "kernels/sampling/config.h"

namespace kernrt::sampling {
namespace {

__device__ __forceinline__ float gumbel(float uniform) {
  constexpr float kLn2 = std::numbers::ln2_v<float>;
  // The hardware's logarithm is too coarse near 1, and that is where the winners are.
  const float series = uniform * fmaf(uniform, fmaf(uniform, fmaf(uniform, 1.f / 4, 1.f / 3), 1.f / 2), 1.f);
  const float logarithm = -kLn2 * approximate_log2(1.f - uniform);
  return -kLn2 * approximate_log2(uniform < 1.f / 32 ? series : logarithm);
}

// The same in every lane.
__device__ __forceinline__ Candidate best_in_warp(Candidate own) {
  // Maps a float's bits to an integer of the same order, and back. Adding 0 makes the two zeros one.
  const auto reorder = [](int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
  const int32_t rank = reorder(__float_as_int(own.score + 0.f));
  const int32_t top = __reduce_max_sync(kAllLanes, rank);
  const uint32_t token =
      __reduce_min_sync(kAllLanes, static_cast<uint32_t>(rank == top ? own.token : kNoToken));
  return {__int_as_float(reorder(top)), static_cast<int32_t>(token)};
}

// Right in the first warp only.
__device__ __forceinline__ Candidate best_in_cta(Candidate own) {
  constexpr int kWarps = kLanes / kWarpSize;
  __shared__ float scores[kWarps];
  __shared__ int32_t tokens[kWarps];
  const Candidate best = best_in_warp(own);
  if (threadIdx.x % kWarpSize == 0) {
    scores[threadIdx.x / kWarpSize] = best.score;
    tokens[threadIdx.x / kWarpSize] = best.token;
  }
  __syncthreads();
  return best_in_warp(threadIdx.x < kWarps ? Candidate{scores[threadIdx.x], tokens[threadIdx.x]}
                                           : Candidate{});
}

template <class T>
__global__ void __launch_bounds__(kLanes) search(const __grid_constant__ Params params, int slice_tokens) {
  constexpr int kSize = kFullPack<T>, kPacks = kTokensPerLane / kSize, kPackStride = kLanes * kSize;
  constexpr auto kNanBits = static_cast<typename Pack<T>::Bits>(0x7fffffff);
  const uint32_t row = this_row();
  const T* logits = params.logits.at<T>(row);
  const int begin = blockIdx.x * slice_tokens, end = lesser(begin + slice_tokens, params.shape.vocabulary);
  wait_for_predecessor();
  if (row >= params.shape.rows) return;

  const RandomBits random = params.random_bits(row);
  const float temperature = params.temperatures
                                ? load_float(params.temperatures.at<void>(row), 0, params.temperatures_dtype)
                                : params.temperature;
  Candidate best;
#pragma unroll 1
  for (int first = begin + threadIdx.x * kSize; first < end; first += kStepTokens) {
    Pack<T> packs[kPacks];
    if (params.shape.aligned && first + (kPacks - 1) * kPackStride + kSize <= end) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack)
        packs[pack] = Pack<T>::load(logits + first + pack * kPackStride);
    } else {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const int start = first + pack * kPackStride;
        packs[pack] = Pack<T>::load_up_to(logits + start, end - start, false, kNanBits);
      }
    }

    // All the noise comes before the first use of a logit, so that it hides their latency.
    float noise[kPacks][kSize] = {};
    if (temperature > 0.f) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
#pragma unroll
        for (int quad = 0; quad < kSize / 4; ++quad) {
          const PhiloxWords bits =
              random.of_quad(static_cast<uint32_t>(first + pack * kPackStride) / 4 + quad);
#pragma unroll
          for (int at = 0; at < 4; ++at) noise[pack][4 * quad + at] = gumbel(to_uniform(bits.words[at]));
        }
      }
    }
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
#pragma unroll
      for (int at = 0; at < kSize; ++at) {
        best.consider(fmaf(temperature, noise[pack][at], packs[pack][at]), first + pack * kPackStride + at);
      }
    }
  }

  best = best_in_cta(is_temperature(temperature) ? best : Candidate{});
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) {
    *params.out.at<int32_t>(row) = best.token;
  } else {
    params.partials[int64_t{row} * gridDim.x + blockIdx.x] = best;
  }
}

__global__ void __launch_bounds__(kRowCtaThreads) pick(const __grid_constant__ Params params, int slices) {
  const uint32_t row = this_row();
  int32_t* out = params.out.at<int32_t>(row);
  wait_for_predecessor();
  if (row >= params.shape.rows) return;

  Candidate best;
  for (int slice = threadIdx.x; slice < slices; slice += kWarpSize) {
    const Candidate partial = params.partials[int64_t{row} * slices + slice];
    best.consider(partial.score, partial.token);
  }
  best = best_in_warp(best);
  if (threadIdx.x == 0) *out = best.token;
}

}  // namespace

void run_cuda(const Params& params, const Stream& stream) {
  const Config config = choose(params.shape, stream.gpu);
  dispatch_float(params.shape.dtype, [&]<class T>() {
    launch<search<T>>(launch_shape(config.search), stream, params, config.slice_tokens);
  });
  if (config.search.tiles > 1) launch<pick>(launch_shape(config.pick), stream, params, config.search.tiles);
}

}  // namespace kernrt::sampling
