#include "kernels/activation/source.cuh"
#include "kernels/quantize/sink.cuh"

namespace kernrt::quantize {

void run_cuda(const Params<activation::GateInput>& params, const Stream& stream) {
  const Config config = choose(params.shape, params.target, stream.gpu);
  dispatch_float(params.shape.dtype,
                 [&]<class T>() { launch_quantiser<activation::GateSource<T>>(params, config, stream); });
}

}  // namespace kernrt::quantize
