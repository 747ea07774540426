// The norms, as sources of row_pipeline.cuh. Fused operations are spelled out, so that every kernel that is
// made from a source rounds alike.
#pragma once

#include "kernels/common/extremes.cuh"
#include "kernels/common/row_pipeline.cuh"
#include "kernels/norm/params.h"

namespace kernrt::norm {

template <class T, bool kAdds>
struct RmsSource {
  using Element = T;
  using Params = RmsInput;
  using Weights = Pack<T>;

  struct Input {
    Pack<T> x, residual;

    __device__ __forceinline__ float operator()(int at) const { return kAdds ? x[at] + residual[at] : x[at]; }
  };

  const Params& params;
  const T* x;
  T* residual;
  bool is_first_row;
  float scale = 0.f;

  __device__ __forceinline__ RmsSource(const Params& params, uint32_t row)
      : params(params),
        x(params.x.at<T>(row)),
        residual(kAdds ? params.residual.at<T>(row) : nullptr),
        is_first_row(row == 0) {}

  __device__ __forceinline__ void prefetch(int column) const {
    kernrt::prefetch(x + column);
    if (kAdds) kernrt::prefetch(residual + column);
    if (is_first_row) kernrt::prefetch(static_cast<const T*>(params.weight) + column);
  }

  template <class Span>
  __device__ __forceinline__ Input load(Span span) const {
    return {span.load(x), kAdds ? span.load(residual) : Pack<T>{}};
  }

  template <class Span>
  __device__ __forceinline__ Weights load_weights(Span span) const {
    return span.load(static_cast<const T*>(params.weight));
  }

  template <class ForEach, class Meanwhile>
  __device__ __forceinline__ void measure(const ForEach& for_each, const Meanwhile& meanwhile) {
    float squares = 0.f;
    for_each([&](auto, const Input& input) {
#pragma unroll
      for (int at = 0; at < kFullPack<T>; ++at) squares = fmaf(input(at), input(at), squares);
    });
    meanwhile();
    scale = rsqrtf(fmaf(sum_over_lanes(squares), params.inverse_width, params.eps));
  }

  template <class Span>
  __device__ __forceinline__ void update(Span span, const Input& input) const {
    if (kAdds) span.store(residual, Pack<T>::of(input));
  }

  __device__ __forceinline__ Values<T> values(const Input& input, const Weights& weight) const {
    return Values<T>::of([&](int at) { return input(at) * scale * (weight[at] + params.weight_offset); });
  }
};

// The mean is rounded, which matters if it dwarfs the deviations. So the second pass also finds what is left
// of it in them.
template <class T, class Weight>
struct LayerSource : SourceDefaults {
  using Element = T;
  using Params = LayerInput;
  using Input = Pack<T>;
  static constexpr int kParts = sizeof(Weight) / sizeof(T);

  struct Weights {
    Pack<Weight> weight[kParts], bias[kParts];
  };

  const Params& params;
  const T* x;
  bool is_first_row;
  float mean = 0.f, scale = 0.f, shift = 0.f;

  __device__ __forceinline__ LayerSource(const Params& params, uint32_t row)
      : params(params), x(params.x.at<T>(row)), is_first_row(row == 0) {}

  __device__ __forceinline__ void prefetch(int column) const {
    kernrt::prefetch(x + column);
    if (!is_first_row) return;
    kernrt::prefetch(static_cast<const Weight*>(params.weight) + column);
    if (params.bias) kernrt::prefetch(static_cast<const Weight*>(params.bias) + column);
  }

  template <class Span>
  __device__ __forceinline__ Input load(Span span) const {
    return span.load(x);
  }

  template <class Span>
  __device__ __forceinline__ Weights load_weights(Span span) const {
    Weights weights{};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Span columns = span.shifted(part * kFullPack<Weight>);
      weights.weight[part] = columns.load(static_cast<const Weight*>(params.weight));
      if (params.bias) weights.bias[part] = columns.load(static_cast<const Weight*>(params.bias));
    }
    return weights;
  }

  template <class ForEach, class Meanwhile>
  __device__ __forceinline__ void measure(const ForEach& for_each, const Meanwhile& meanwhile) {
    float sum = 0.f, rest = 0.f, squares = 0.f;
    for_each([&](auto, const Input& input) {
#pragma unroll
      for (int at = 0; at < kFullPack<T>; ++at) sum += input[at];
    });
    mean = __fmul_rn(sum_over_lanes<0>(sum), params.inverse_width);
    for_each([&](auto span, const Input& input) {
#pragma unroll
      for (int at = 0; at < kFullPack<T>; ++at) {
        const float deviation = span.has(at) ? input[at] - mean : 0.f;
        rest += deviation;
        squares = fmaf(deviation, deviation, squares);
      }
    });
    meanwhile();
    rest = __fmul_rn(sum_over_lanes<1>(rest), params.inverse_width);
    squares = __fmul_rn(sum_over_lanes<2>(squares), params.inverse_width);
    scale = rsqrtf(max_or_nan(fmaf(-rest, rest, squares), 0.f) + params.eps);
    shift = __fmul_rn(-rest, scale);
  }

  __device__ __forceinline__ Values<T> values(const Input& input, const Weights& weights) const {
    return Values<T>::of([&](int at) {
      const int part = at / kFullPack<Weight>, place = at % kFullPack<Weight>;
      return fmaf(fmaf(input[at] - mean, scale, shift), weights.weight[part][place],
                  weights.bias[part][place]);
    });
  }
};

}  // namespace kernrt::norm
