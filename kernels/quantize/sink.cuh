// Quantisation, as a sink of row_pipeline.cuh. The format and the scaling are run-time choices, which keeps
// the kernels few.
#pragma once

#include "kernels/common/approximate.cuh"
#include "kernels/common/extremes.cuh"
#include "kernels/common/quantise.cuh"
#include "kernels/common/row_pipeline.cuh"
#include "kernels/quantize/config.h"

namespace kernrt::quantize {

// Four values as the bytes of a word, the first at the lowest address.
template <Format kFormat>
__device__ __forceinline__ uint32_t pack_quad(float a, float b, float c, float d) {
  if constexpr (kFormat == Format::kInt8) {
    return pack_int8_quad(a, b, c, d);
  } else {
    using Stored = std::conditional_t<kFormat == Format::kE4M3, E4M3, E5M2>;
    return pack_fp8_pair<Stored>(a, b) | pack_fp8_pair<Stored>(c, d) << 16;
  }
}

// One pack's values, quantised.
template <class T>
struct Bytes {
  static constexpr int kWords = kFullPack<T> / 4;
  uint32_t words[kWords];

  template <Format kFormat>
  __device__ __forceinline__ static Bytes of(const Values<T>& values, float inverse) {
    Bytes bytes;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const auto scaled = [&](int at) { return values(4 * word + at) * inverse; };
      bytes.words[word] = pack_quad<kFormat>(scaled(0), scaled(1), scaled(2), scaled(3));
    }
    return bytes;
  }

  __device__ __forceinline__ void store(uint8_t* target) const {
    if constexpr (kWords == 1) {
      *reinterpret_cast<uint32_t*>(target) = words[0];
    } else {
      *reinterpret_cast<uint2*>(target) = make_uint2(words[0], words[1]);
    }
  }

  __device__ __forceinline__ void store_up_to(uint8_t* target, int count, bool aligned) const {
    if (aligned && count >= kFullPack<T>) return store(target);
#pragma unroll
    for (int at = 0; at < kFullPack<T>; ++at) {
      if (at < count) target[at] = static_cast<uint8_t>(words[at / 4] >> (at % 4 * 8));
    }
  }
};

// Calls `body(format)`, where `format()` is a constant.
template <class Body>
__device__ __forceinline__ void with_format(Format format, const Body& body) {
  if (format == Format::kE4M3) return body(std::integral_constant<Format, Format::kE4M3>{});
  if (format == Format::kE5M2) return body(std::integral_constant<Format, Format::kE5M2>{});
  body(std::integral_constant<Format, Format::kInt8>{});
}

// Columns beyond a span's end need no mask: a source turns their zeros into zeros, or its whole row is not
// finite.
template <class T>
__device__ __forceinline__ float greatest_magnitude(const Values<T>& values, float so_far) {
#pragma unroll
  for (int at = 0; at < kFullPack<T>; ++at) so_far = max_or_nan(so_far, fabsf(values(at)));
  return so_far;
}

// One step of Newton's method rounds as a division does, since a scale and its reciprocal are normal.
__device__ __forceinline__ float reciprocal(float scale) {
  const float estimate = approximate_reciprocal(scale);
  return fmaf(estimate, -fmaf(scale, estimate, -1.f), estimate);
}

struct SinkParams {
  Teams teams;
  int group_shift;  // log2 of the group size, in a kernel that holds its packs
  Target target;

  SinkParams(const Config& config, const Target& target)
      : teams(config.teams), group_shift(std::countr_zero<uint64_t>(teams.run_size)), target(target) {}
};

template <class T, bool kTakesTensors>
struct Sink {
  using Params = SinkParams;
  static constexpr int kRoomForWeights = 32;

  const Params& params;
  const Target& target;
  uint8_t* out;
  float* scales;
  bool has_row;
  float shared_inverse = 0.f;  // of a scale that serves all rows

  __device__ __forceinline__ Sink(const Params& params, uint32_t row, bool has_row)
      : params(params),
        target(params.target),
        out(target.out.at<uint8_t>(row)),
        scales(target.scales.at<float>(row)),
        has_row(has_row) {}

  __device__ __forceinline__ void prefetch() const {
    if (target.given.values) kernrt::prefetch(target.given.values);
  }

  __device__ __forceinline__ void prepare() {
    if (target.scaling == Scaling::kGiven) shared_inverse = reciprocal(target.given_scale());
    if (kTakesTensors && target.scaling == Scaling::kPerTensor) shared_inverse = scale_tensor();
  }

  template <int kPacks, class ValuesOf>
  __device__ __forceinline__ void take_held(HeldSpans<T, kPacks> spans, const ValuesOf& values_of) const {
    Values<T> values[kPacks];
    spans.for_each([&](int pack, WholeSpan) { values[pack] = values_of(pack); });

    float inverses[kPacks];
    if (target.scaling == Scaling::kPerGroup) {
      scale_groups(spans, values, inverses);
    } else {
      const float inverse = is_shared() ? shared_inverse : scale_row(spans, values);
#pragma unroll
      for (float& each : inverses) each = inverse;
    }
    with_format(target.format, [&](auto format) {
      spans.for_each([&](int pack, WholeSpan span) {
        if (span.inside)
          Bytes<T>::template of<format()>(values[pack], inverses[pack]).store(out + span.column);
      });
    });
  }

  template <class Peek, class Take>
  __device__ __forceinline__ void take_streamed(int64_t width, bool aligned, const Peek& peek,
                                                const Take& take) const {
    const Teams& teams = params.teams;
    const int member = threadIdx.x % teams.lanes, teams_in_cta = blockDim.x / teams.lanes;
    aligned = aligned && teams.run_size % kFullPack<T> == 0;
    float inverse = shared_inverse;
    // All of a CTA's threads take as many turns, since they share the reductions.
#pragma unroll 1
    for (int64_t first = blockIdx.x * teams_in_cta; first < teams.runs; first += gridDim.x * teams_in_cta) {
      const int64_t run = first + threadIdx.x / teams.lanes;
      const int64_t begin = run * teams.run_size, end = lesser(begin + teams.run_size, width);
      if (!is_shared()) {
        float magnitude = 0.f;
        for_each_span<T>(begin, end, aligned, member, teams.lanes,
                         [&](PartialSpan span) { magnitude = greatest_magnitude(peek(span), magnitude); });
        inverse =
            settle(max_over_lanes(magnitude, teams.lanes), run, has_row && run < teams.runs && member == 0);
      }
      for_each_span<T>(begin, end, aligned, member, teams.lanes, [&](PartialSpan span) {
        const Values<T> values = take(span);
        Bytes<T> bytes;
        with_format(target.format,
                    [&](auto format) { bytes = Bytes<T>::template of<format()>(values, inverse); });
        bytes.store_up_to(out + span.column, span.count(), aligned);
      });
    }
  }

 private:
  __device__ __forceinline__ bool is_shared() const { return target.scaling <= Scaling::kPerTensor; }

  // Returns the reciprocal of the scale for a magnitude, and may write that scale as the row's `index`th.
  __device__ __forceinline__ float settle(float magnitude, int64_t index, bool writes) const {
    const float scale = target.range.scale_for(magnitude);
    if (writes) scales[index * target.scale_stride] = scale;
    return reciprocal(scale);
  }

  __device__ __forceinline__ float scale_tensor() const {
    static_assert(kPartialMaxima == 4 * kWarpSize);
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    const float4 maxima = reinterpret_cast<const float4*>(target.partial_maxima)[thread % kWarpSize];
    const float magnitude = max_or_nan(max_or_nan(maxima.x, maxima.y), max_or_nan(maxima.z, maxima.w));
    return settle(max_over_warp(magnitude), 0, this_row() == 0 && this_item() == 0);
  }

  template <int kPacks>
  __device__ __forceinline__ float scale_row(HeldSpans<T, kPacks> spans,
                                             const Values<T> (&values)[kPacks]) const {
    float magnitude = 0.f;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      magnitude = max_or_nan(magnitude, greatest_magnitude(values[pack], 0.f));
    }
    if (spans.width == 0) magnitude = 0.f;  // the mean square of no values is NaN
    return settle(max_over_lanes(magnitude, blockDim.x), 0, has_row && threadIdx.x == 0);
  }

  template <int kPacks>
  __device__ __forceinline__ void scale_groups(HeldSpans<T, kPacks> spans, const Values<T> (&values)[kPacks],
                                               float (&inverses)[kPacks]) const {
    float magnitudes[kPacks];
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) magnitudes[pack] = greatest_magnitude(values[pack], 0.f);
    max_over_neighbours(magnitudes, params.teams.lanes);
    const bool leads = (threadIdx.x & (params.teams.lanes - 1)) == 0;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const WholeSpan span = spans[pack];
      inverses[pack] = settle(magnitudes[pack], span.column >> params.group_shift, leads && span.inside);
    }
  }
};

template <class Source, class Input>
void launch_quantiser(const Params<Input>& params, const Config& config, const Stream& stream) {
  using Quantiser = Sink<typename Source::Element, std::is_same_v<Input, Rows>>;
  launch_rows<Source, Quantiser, 2, 4>(params.shape, config.launch, stream, params.input,
                                       SinkParams(config, params.target));
}

}  // namespace kernrt::quantize
