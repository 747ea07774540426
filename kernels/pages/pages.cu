#include "kernels/common/launch.cuh"
#include "kernels/pages/config.h"

namespace kernrt::pages {
namespace {

template <class Body>
__device__ __forceinline__ void for_each_item(int32_t items, const Body& body) {
  // Unsigned, since the last step may pass 2^31.
  for (uint32_t item = blockIdx.x * kCtaThreads + threadIdx.x; item < items;
       item += gridDim.x * kCtaThreads) {
    body(static_cast<int32_t>(item));
  }
}

__global__ void __launch_bounds__(kCtaThreads) locate_tokens(const __grid_constant__ LocateParams params) {
  wait_for_predecessor();

  // A search sees too little of qo_indptr to tell that it is malformed, and would give some token a wrong
  // slot. This pass also brings it into L1 for the searches.
  bool is_sound = true;
  if (params.qo_indptr) {
    for (int64_t index = threadIdx.x; index <= params.batch; index += kCtaThreads) {
      is_sound &= params.is_sound_qo_indptr(index);
    }
    is_sound = __syncthreads_and(is_sound);
  }
  for_each_item(params.tokens, [&](int32_t token) {
    params.store(token, is_sound ? params.locate(token) : Location{Location::Status::kPadding});
  });
}

__global__ void __launch_bounds__(kCtaThreads) find_lengths(const __grid_constant__ LengthParams params) {
  wait_for_predecessor();
  for_each_item(params.batch,
                [&](int32_t request) { params.kv_lens.store(request, params.length_of(request).value); });
}

}  // namespace

void run_cuda(const LocateParams& params, const Stream& stream) {
  launch<locate_tokens>({dim3(choose(params.tokens, stream.gpu)), dim3(kCtaThreads)}, stream, params);
}

void run_cuda(const LengthParams& params, const Stream& stream) {
  launch<find_lengths>({dim3(choose(params.batch, stream.gpu)), dim3(kCtaThreads)}, stream, params);
}

}  // namespace kernrt::pages
