#include "kernels/attention/short_queries.cuh"

namespace kernrt::attention {

template void launch_short<Variant::kFp8>(const RunParams&, const Stream&);

}  // namespace kernrt::attention
