#include "kernels/norm/config.h"
#include "kernels/norm/sources.cuh"

namespace kernrt::norm {

void run_cuda(const RmsParams& params, const Stream& stream) {
  const RowLaunch config = choose(params.shape, stream.gpu);
  dispatch_rms(params.shape.dtype, params.input, [&]<class T, bool kAdds>() {
    launch_rows<RmsSource<T, kAdds>, Store<T>, 2, 4>(params.shape, config, stream, params.input, params.out);
  });
}

void run_cuda(const LayerParams& params, const Stream& stream) {
  const RowLaunch config = choose(params.shape, stream.gpu);
  dispatch_layer(params, [&]<class T, class Weight>() {
    launch_rows<LayerSource<T, Weight>, Store<T>, 2, 4>(params.shape, config, stream, params.input,
                                                        params.out);
  });
}

}  // namespace kernrt::norm
