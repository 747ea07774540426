// The portable products of fp16 and bf16, and the way into all portable kernels.
#include "kernels/gemm/portable.h"
#include "kernels/gemm/portable_mma.cuh"

namespace kernrt::gemm {

void run_portable(const Params& params, const Stream& stream) {
  const int tile = choose_portable(params, stream.gpu);
  const Element element = params.weight.element;
  if (element == Element::kFloat32) return portable::run_float32(params, tile, stream);
  if (element == Element::kInt4) return portable::run_int4(params, tile, stream);
  if (!is_16bit(element)) return portable::run_8bit(params, tile, stream);
  dispatch_16bit(static_cast<DType>(element),
                 [&]<class T>() { portable::launch_mma<portable::PlainProduct<T>>(params, tile, stream); });
}

}  // namespace kernrt::gemm
