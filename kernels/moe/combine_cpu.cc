#include <cmath>

#include "kernels/common/cpu_rows.h"
#include "kernels/moe/combine.h"

namespace kernrt::moe {
namespace {

constexpr int64_t kColumnsAtOnce = 1024;

template <class T>
void combine_columns(const CombineParams& params, int32_t token, int64_t first, int64_t columns) {
  simd::Floats sums[kColumnsAtOnce / simd::kLanes];
  simd::for_each_vector(columns, [&](int64_t start, int) { sums[start / simd::kLanes] = simd::Floats{}; });
  for (int32_t choice = 0; choice < params.top_k; ++choice) {
    const int32_t row = params.checked_row(params.positions.at_offset(params.position_offset(token, choice)));
    if (row == kSkipped) continue;
    const ChoiceWeights& weights = params.weights;
    const float weight =
        weights.data ? read_float(weights.data, params.weight_offset(token, choice), weights.dtype) : 1.f;
    const T* source = static_cast<const T*>(params.sorted) + greater(row, 0) * params.sorted_stride + first;
    simd::for_each_vector(columns, [&](int64_t start, int count) {
      sums[start / simd::kLanes] += weight * (row < 0 ? simd::splat(NAN) : simd::load(source + start, count));
    });
  }
  T* target = static_cast<T*>(params.out) + token * params.out_stride + first;
  simd::for_each_vector(columns, [&](int64_t start, int count) {
    simd::store(target + start, sums[start / simd::kLanes], count);
  });
}

}  // namespace

void run_cpu(const CombineParams& params) {
  dispatch_float(params.dtype, [&]<class T>() {
    for_each_row(params.tokens, params.width * params.top_k, [&](int32_t token) {
      for (int64_t first = 0; first < params.width; first += kColumnsAtOnce)
        combine_columns<T>(params, token, first, lesser(kColumnsAtOnce, params.width - first));
    });
  });
}

}  // namespace kernrt::moe
