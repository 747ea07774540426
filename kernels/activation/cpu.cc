#include "kernels/activation/params.h"
#include "kernels/common/cpu_rows.h"

namespace kernrt::activation {

void run_cpu(const Params& params) {
  const int64_t width = params.shape.width;
  dispatch_float(params.shape.dtype, [&]<class T>() {
    for_each_row(params.shape.rows, 2 * width, [&](int32_t row) {
      const T* gates = params.x.at<T>(row);
      const T* ups = gates + width;
      T* out = params.out.at<T>(row);
      simd::for_each_vector(width, [&](int64_t start, int count) {
        const simd::Floats gate = simd::load(gates + start, count);
        simd::store(out + start, gate / (1.f + simd::exp(-gate)) * simd::load(ups + start, count), count);
      });
    });
  });
}

}  // namespace kernrt::activation
