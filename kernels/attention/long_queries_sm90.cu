#include "kernels/attention/long_queries_sm90.cuh"

namespace kernrt::attention {

template void launch_long_sm90<Flavour::kPlain>(const KernelParams&, const Stream&);

}  // namespace kernrt::attention
