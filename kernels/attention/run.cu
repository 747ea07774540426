#include "kernels/attention/kernels.cuh"

namespace kernrt::attention {

void run_cuda(const RunParams& params, const Stream& stream) {
  if (params.tokens == 0) return;
  if (launches_long(params.shape, params.config))
    (params.config.hopper ? launch_long_sm90 : launch_long)(params, stream);
  if (launches_short(params.shape, params.config)) launch_short(params, stream);
  if (launches_merge(params.shape, params.config)) launch_merge(params, stream);
}

}  // namespace kernrt::attention
