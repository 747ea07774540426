#include "kernels/attention/kernels.cuh"

namespace kernrt::attention {

void run_cuda(const RunParams& params, const Stream& stream) {
  if (params.tokens == 0) return;
  const bool has_short = may_have_short(params.shape, params.config);
  // Even with no work, a mainloop must come between the planner and the merge.
  if (may_have_long(params.shape, params.config) || !has_short) launch_long(params, stream);
  if (has_short) launch_short(params, stream);
  if (params.config.cluster == 0) launch_merge(params, stream);
}

}  // namespace kernrt::attention
