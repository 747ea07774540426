// Quantisation to 8 bits: of an array as it is, or of what a norm or a gated activation makes of it.
//
// stored = round(value * (1 / scale)), with the reciprocal and the product each rounded to fp32.
#pragma once

#include <cmath>

#include "kernels/activation/params.h"
#include "kernels/common/head_scale.h"
#include "kernels/norm/params.h"

namespace kernrt::quantize {

enum class Format { kE4M3, kE5M2, kInt8 };

// Where scales come from. All but the first are computed, and written.
enum class Scaling { kGiven, kPerTensor, kPerRow, kPerGroup };

// A scale for a tensor takes two launches. The first leaves this many maxima, each of a part of it.
inline constexpr int kPartialMaxima = 128;

// Scales are kept within these, so that they and their reciprocals are normal numbers.
inline constexpr float kLeastScale = 0x1p-126f, kGreatestScale = 0x1p126f;

// The value that a computed scale maps the greatest magnitude to.
struct Range {
  float largest, inverse;

  // magnitude / largest, correctly rounded without a division. NaN for a magnitude that is not finite.
  KERNRT_HD float scale_for(float magnitude) const {
    const float estimate = magnitude * inverse;
    const float scale = fmaf(fmaf(-estimate, largest, magnitude), inverse, estimate);
    return greater(scale, kLeastScale);
  }
};

inline Range range_of(Format format) {
  const float largest = format == Format::kE4M3 ? 448.f : format == Format::kE5M2 ? 57344.f : 127.f;
  return {largest, 1.f / largest};
}

struct Target {
  Format format;
  Scaling scaling;
  Range range;
  int64_t group_size;    // with kPerGroup, where it is less than the width
  int64_t scale_stride;  // between a row's scales, in elements
  HeadScale given;
  float* partial_maxima;  // scratch, with kPerTensor on a GPU
  Rows out, scales;

  KERNRT_HD float given_scale() const { return clamped(given[0], kLeastScale, kGreatestScale); }
};

template <class Input>
struct Params {
  RowShape shape;
  Input input;
  Target target;
};

void run_cpu(const Params<Rows>& params);
void run_cuda(const Params<Rows>& params, const Stream& stream);
// These take any scaling but kPerTensor.
void run_cpu(const Params<norm::RmsInput>& params);
void run_cuda(const Params<norm::RmsInput>& params, const Stream& stream);
void run_cpu(const Params<activation::GateInput>& params);
void run_cuda(const Params<activation::GateInput>& params, const Stream& stream);

}  // namespace kernrt::quantize
