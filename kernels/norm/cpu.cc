#include <cmath>
#include <utility>

#include "kernels/common/cpu_rows.h"
#include "kernels/norm/params.h"

namespace kernrt::norm {
namespace {

template <class T, bool kAdds>
void normalise_row(const Params& params, int32_t row) {
  const int64_t width = params.shape.width;
  const float weight_offset = params.weight_offset;
  const T* weight = static_cast<const T*>(params.weight);
  const T* x = params.x.at<T>(row);
  T* residual = params.residual.at<T>(row);
  T* out = params.out.at<T>(row);
  const auto input = [&](int64_t start, int count) {
    const simd::Floats values = simd::load(x + start, count);
    return kAdds ? values + simd::load(residual + start, count) : values;
  };

  // Two sums take turns, so that an addition need not wait for the one before it.
  simd::Floats squares{}, other_squares{};
  simd::for_each_vector(width, [&](int64_t start, int count) {
    const simd::Floats values = input(start, count);
    squares = std::exchange(other_squares, squares + values * values);
  });
  const float scale = 1.f / std::sqrt(simd::horizontal_sum(squares + other_squares) / width + params.eps);

  simd::for_each_vector(width, [&](int64_t start, int count) {
    const simd::Floats values = input(start, count);
    if (kAdds) simd::store(residual + start, values, count);
    simd::store(out + start, values * scale * (simd::load(weight + start, count) + weight_offset), count);
  });
}

}  // namespace

void run_cpu(const Params& params) {
  dispatch_float(params.shape.dtype, [&]<class T>() {
    for_each_row(params.shape.rows, params.shape.width, [&](int32_t row) {
      params.residual ? normalise_row<T, true>(params, row) : normalise_row<T, false>(params, row);
    });
  });
}

}  // namespace kernrt::norm
