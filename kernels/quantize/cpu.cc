#include <atomic>
#include <bit>

#include "kernels/activation/cpu_source.h"
#include "kernels/common/cpu_rows.h"
#include "kernels/norm/cpu_sources.h"
#include "kernels/quantize/params.h"

namespace kernrt::quantize {
namespace {

template <class T>
class PlainSource {
 public:
  PlainSource(const Rows& x, int32_t row, int64_t) : x_(x.at<T>(row)) {}

  simd::Floats peek(int64_t start, int count) const { return simd::load(x_ + start, count); }
  simd::Floats take(int64_t start, int count) const { return peek(start, count); }

 private:
  const T* x_;
};

// As bits, which order as magnitudes do, with NaN above infinity.
template <class Source>
int32_t greatest_magnitude(const Source& source, int64_t begin, int64_t size) {
  simd::Ints greatest{};
  simd::for_each_vector(size, [&](int64_t start, int count) {
    const simd::Ints bits = simd::Ints(simd::abs(source.peek(begin + start, count)));
    greatest = (simd::kLaneIndex < count) & (bits > greatest) ? bits : greatest;
  });
  int32_t result = 0;
  for (int lane = 0; lane < simd::kLanes; ++lane) result = greater(result, greatest[lane]);
  return result;
}

// Writes the scale for a magnitude, and returns its reciprocal.
float settle(const Target& target, int32_t magnitude, float* scale) {
  *scale = target.range.scale_for(std::bit_cast<float>(magnitude));
  return 1.f / *scale;
}

template <class Source>
void store_run(const Source& source, int64_t begin, int64_t size, float inverse, Format format,
               uint8_t* out) {
  simd::for_each_vector(size, [&](int64_t start, int count) {
    const simd::Floats values = source.take(begin + start, count) * inverse;
    uint8_t* target = out + begin + start;
    switch (format) {
      case Format::kE4M3: return simd::store(reinterpret_cast<E4M3*>(target), values, count);
      case Format::kE5M2: return simd::store(reinterpret_cast<E5M2*>(target), values, count);
      case Format::kInt8: return simd::store(reinterpret_cast<int8_t*>(target), values, count);
    }
  });
}

// `shared_inverse` serves if the scales are neither per row nor per group.
template <class Source, class Input>
void quantise_rows(const Params<Input>& params, float shared_inverse) {
  const Target& target = params.target;
  const int64_t width = params.shape.width;
  const bool has_groups = target.scaling == Scaling::kPerGroup;
  const int64_t run_size = has_groups ? target.group_size : width;
  const int64_t runs = has_groups ? ceil_div(width, run_size) : 1;
  for_each_row(params.shape.rows, width, [&](int32_t row) {
    const Source source(params.input, row, width);
    for (int64_t run = 0; run < runs; ++run) {
      const int64_t begin = run * run_size, size = lesser(run_size, width - begin);
      const float inverse = target.scaling <= Scaling::kPerTensor
                                ? shared_inverse
                                : settle(target, greatest_magnitude(source, begin, size),
                                         target.scales.at<float>(row) + run * target.scale_stride);
      store_run(source, begin, size, inverse, target.format, target.out.at<uint8_t>(row));
    }
  });
}

template <class T>
float settle_for_tensor(const Params<Rows>& params) {
  const int64_t width = params.shape.width;
  std::atomic<int32_t> greatest = 0;
  for_each_row(params.shape.rows, width, [&](int32_t row) {
    const int32_t magnitude = greatest_magnitude(PlainSource<T>(params.input, row, width), 0, width);
    for (int32_t seen = greatest; seen < magnitude && !greatest.compare_exchange_weak(seen, magnitude);) {
    }
  });
  return settle(params.target, greatest, params.target.scales.at<float>(0));
}

}  // namespace

void run_cpu(const Params<Rows>& params) {
  dispatch_float(params.shape.dtype, [&]<class T>() {
    const bool is_per_tensor = params.target.scaling == Scaling::kPerTensor;
    quantise_rows<PlainSource<T>>(
        params, is_per_tensor ? settle_for_tensor<T>(params) : 1.f / params.target.given_scale());
  });
}

void run_cpu(const Params<norm::RmsInput>& params) {
  norm::dispatch_rms(params.shape.dtype, params.input, [&]<class T, bool kAdds>() {
    quantise_rows<norm::CpuRmsSource<T, kAdds>>(params, 1.f / params.target.given_scale());
  });
}

void run_cpu(const Params<activation::GateInput>& params) {
  dispatch_float(params.shape.dtype, [&]<class T>() {
    quantise_rows<activation::CpuGateSource<T>>(params, 1.f / params.target.given_scale());
  });
}

}  // namespace kernrt::quantize
