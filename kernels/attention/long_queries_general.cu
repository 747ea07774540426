#include "kernels/attention/long_queries.cuh"

namespace kernrt::attention {

template void launch_long<Variant::kGeneral>(const RunParams&, const Stream&);

}  // namespace kernrt::attention
