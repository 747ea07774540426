#include "kernels/activation/config.h"
#include "kernels/activation/source.cuh"

namespace kernrt::activation {

void run_cuda(const Params& params, const Stream& stream) {
  const RowLaunch config = choose(params.shape, stream.gpu);
  dispatch_float(params.shape.dtype, [&]<class T>() {
    launch_rows<GateSource<T>, Store<T>, kHeldPacks>(params.shape, config, stream, params.input, params.out);
  });
}

}  // namespace kernrt::activation
