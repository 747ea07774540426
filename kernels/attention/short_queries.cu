#include "kernels/attention/short_queries.cuh"

namespace kernrt::attention {

template void launch_short<Flavour::kPlain>(const KernelParams&, const Stream&);

}  // namespace kernrt::attention
