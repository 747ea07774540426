#include "kernels/activation/cpu_source.h"
#include "kernels/common/cpu_pipeline.h"

namespace kernrt::activation {

void run_cpu(const Params& params) {
  dispatch_float(params.shape.dtype,
                 [&]<class T>() { store_rows<CpuGateSource<T>>(params.shape, params.input, params.out); });
}

}  // namespace kernrt::activation
