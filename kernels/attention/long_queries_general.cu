#include "kernels/attention/long_queries.cuh"

namespace kernrt::attention {

template void launch_long<Flavour::kGeneral>(const KernelParams&, const Stream&);

}  // namespace kernrt::attention
