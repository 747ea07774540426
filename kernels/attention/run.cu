#include "kernels/attention/kernels.cuh"

namespace kernrt::attention {

void run_cuda(const RunParams& params, const Stream& stream) {
  if (params.tokens == 0) return;
  if (may_have_long(params.shape, params.config)) launch_long(params, stream);
  if (may_have_short(params.shape, params.config)) launch_short(params, stream);
  if (params.config.cluster == 0) launch_merge(params, stream);
}

}  // namespace kernrt::attention
