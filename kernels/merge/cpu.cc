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

}  // namespace kernrt::merge
