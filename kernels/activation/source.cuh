// The gated activations, as a source of row_pipeline.cuh.
#pragma once

#include <numbers>

#include "kernels/activation/formulas.h"
#include "kernels/common/approximate.cuh"
#include "kernels/common/extremes.cuh"
#include "kernels/common/row_pipeline.cuh"

namespace kernrt::activation {

struct GpuMath {
  using Real = float;

  __device__ __forceinline__ static float of(float value) { return value; }
  __device__ __forceinline__ static float abs(float x) { return fabsf(x); }
  __device__ __forceinline__ static float min(float x, float limit) { return min_or_nan(x, limit); }
  __device__ __forceinline__ static float max(float x, float limit) { return max_or_nan(x, limit); }
  __device__ __forceinline__ static float fma(float a, float b, float c) { return fmaf(a, b, c); }
  __device__ __forceinline__ static float divide(float a, float b) { return a * approximate_reciprocal(b); }
  __device__ __forceinline__ static float exp(float x) {
    return approximate_exp2(x * std::numbers::log2e_v<float>);
  }
};

// The function is a run-time choice, made once a pack, which keeps the kernels few.
template <class T>
struct GateSource : SourceDefaults {
  using Element = T;
  using Params = GateInput;

  // A pack of gates and one of ups, or two of both if they are interleaved.
  struct Input {
    Pack<T> first, second;
  };

  const Params& params;
  const T* x;

  __device__ __forceinline__ GateSource(const Params& params, uint32_t row)
      : params(params), x(params.x.at<T>(row)) {}

  // All columns together cover the row, however it is ordered.
  __device__ __forceinline__ void prefetch(int column) const {
    kernrt::prefetch(x + column);
    kernrt::prefetch(x + params.width + column);
  }

  template <class Span>
  __device__ __forceinline__ Input load(Span span) const {
    const Span first = params.interleaved ? span.doubled() : span;
    const Span second = params.interleaved ? first.shifted(kFullPack<T>) : first;
    return {first.load(x), second.load(params.interleaved ? x : x + params.width)};
  }

  __device__ __forceinline__ Values<T> values(const Input& input, Weights) const {
    const Input halves = params.interleaved ? separated(input) : input;
    if (params.function == Function::kSilu) return activated<Function::kSilu>(halves);
    if (params.function == Function::kGelu) return activated<Function::kGelu>(halves);
    if (params.function == Function::kGeluTanh) return activated<Function::kGeluTanh>(halves);
    return activated<Function::kClampedSwiglu>(halves);
  }

 private:
  __device__ __forceinline__ static Input separated(const Input& input) {
    Input halves;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const Pack<T>& mixed = word < 2 ? input.first : input.second;
      const uint32_t low = mixed.words[word % 2 * 2], high = mixed.words[word % 2 * 2 + 1];
      halves.first.words[word] = sizeof(T) == 4 ? low : __byte_perm(low, high, 0x5410);
      halves.second.words[word] = sizeof(T) == 4 ? high : __byte_perm(low, high, 0x7632);
    }
    return halves;
  }

  template <Function kFunction>
  __device__ __forceinline__ Values<T> activated(const Input& halves) const {
    return Values<T>::of(
        [&](int at) { return gated<kFunction, GpuMath>(halves.first[at], halves.second[at], params); });
  }
};

}  // namespace kernrt::activation
