#include "kernels/attention/cpu.h"

#include "kernels/mla/params.h"

namespace kernrt::mla {

static_assert(kLatentDim <= attention::kMaxHeadDim && kRopeDim <= attention::Tails::kMaxDim);

void run_cpu(const Params& params) { attention::run_cpu(params, {params.q_pe, params.k_pe, kRopeDim}); }

}  // namespace kernrt::mla
