#include "kernels/norm/sources.cuh"
#include "kernels/quantize/sink.cuh"

namespace kernrt::quantize {

void run_cuda(const Params<norm::RmsInput>& params, const Stream& stream) {
  const Config config = choose_for_norm(params.shape, params.target, stream.gpu);
  norm::dispatch_rms(params.shape.dtype, params.input, [&]<class T, bool kAdds>() {
    launch_quantiser<norm::RmsSource<T, kAdds>>(params, config, stream);
  });
}

}  // namespace kernrt::quantize
