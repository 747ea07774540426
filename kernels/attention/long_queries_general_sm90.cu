#include "kernels/attention/long_queries_sm90.cuh"

namespace kernrt::attention {

template void launch_long_sm90<Flavour::kGeneral>(const KernelParams&, const Stream&);

}  // namespace kernrt::attention
