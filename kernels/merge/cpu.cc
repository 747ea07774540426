#include "kernels/common/cpu_rows.h"
#include "kernels/merge/params.h"

namespace kernrt::merge {

void run_cpu(const Params& params) {
  const int64_t width = params.shape.width;
  dispatch_float(params.shape.dtype, [&]<class T>() {
    for_each_row(params.shape.rows, 2 * width, [&](int32_t row) {
      const Weights weights = weigh(*params.a.lse.at<float>(row), *params.b.lse.at<float>(row));
      const T* a = params.a.out.at<T>(row);
      const T* b = params.b.out.at<T>(row);
      T* out = params.merged.out.at<T>(row);
      simd::for_each_vector(width, [&](int64_t start, int count) {
        const auto share = [&](const T* state, float weight) {
          return weight == 0.f ? simd::Floats{} : weight * simd::load(state + start, count);
        };
        simd::store(out + start, share(a, weights.a) + share(b, weights.b), count);
      });
      *params.merged.lse.at<float>(row) = weights.lse;
    });
  });
}

void run_cpu(const StackParams& params) {
  // The sums that are held at once. A state's weight is found once for each such block.
  constexpr int64_t kBlock = 256;
  const int64_t width = params.shape.width;
  dispatch_float(params.shape.dtype, [&]<class T>() {
    for_each_row(params.shape.rows, (params.count + int64_t{1}) * width, [&](int32_t row) {
      const StackRow stack(params, row);
      T* out = params.merged.out.at<T>(row);
      for (int64_t first = 0; first < width; first += kBlock) {
        const int64_t columns = lesser(width - first, kBlock);
        simd::Floats sums[kBlock / simd::kLanes] = {};
        for (int32_t state = 0; state < params.count; ++state) {
          const float weight = stack.weight_of(state);
          if (weight == 0.f) continue;
          const T* values = stack.out_of<T>(state) + first;
          simd::for_each_vector(columns, [&](int64_t start, int count) {
            sums[start / simd::kLanes] += weight * simd::load(values + start, count);
          });
        }
        simd::for_each_vector(columns, [&](int64_t start, int count) {
          simd::store(out + first + start, sums[start / simd::kLanes], count);
        });
      }
      if (params.merged.lse) *params.merged.lse.at<float>(row) = stack.merged_lse();
    });
  });
}

}  // namespace kernrt::merge
