#include "kernels/common/cpu_pipeline.h"
#include "kernels/norm/cpu_sources.h"

namespace kernrt::norm {

void run_cpu(const RmsParams& params) {
  dispatch_rms(params.shape.dtype, params.input, [&]<class T, bool kAdds>() {
    store_rows<CpuRmsSource<T, kAdds>>(params.shape, params.input, params.out);
  });
}

void run_cpu(const LayerParams& params) {
  dispatch_layer(params, [&]<class T, class Weight>() {
    store_rows<CpuLayerSource<T, Weight>>(params.shape, params.input, params.out);
  });
}

}  // namespace kernrt::norm
