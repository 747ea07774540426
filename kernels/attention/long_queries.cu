#include "kernels/attention/long_queries.cuh"

namespace kernrt::attention {

template void launch_long<Variant::kPlain>(const RunParams&, const Stream&);

}  // namespace kernrt::attention
