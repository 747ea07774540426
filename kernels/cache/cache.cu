#include "kernels/cache/config.h"
#include "kernels/common/pack.cuh"
#include "kernels/common/row_tiling.cuh"

namespace kernrt::cache {
namespace {

template <class T, int kSize>
__global__ void __launch_bounds__(kRowCtaThreads)
    append(const __grid_constant__ Params params, Divisor items_per_head) {
  using Values = Pack<T, kSize>;
  const uint32_t token = this_row();
  const int item = static_cast<int>(this_item());
  const int head = items_per_head.quotient(item), column = items_per_head.remainder(item) * kSize;
  const bool has_key = column < params.shape.k_dim, has_value = column < params.shape.v_dim;
  const T* k = params.k.at<T>(token, head) + column;
  const T* v = params.v.at<T>(token, head) + column;
  wait_for_predecessor();
  if (token >= params.shape.tokens || head >= params.shape.heads) return;

  // These do not wait for the slot, which saves a trip to memory.
  const Values key = has_key ? Values::load(k) : Values{}, value = has_value ? Values::load(v) : Values{};
  const int64_t slot = params.slots[token];
  if (!params.has_slot(slot)) return;
  const Place place = params.place_of(slot);
  if (has_key) key.store(params.k_cache.at<T>(place, head) + column);
  if (has_value) value.store(params.v_cache.at<T>(place, head) + column);
}

}  // namespace

void run_cuda(const Params& params, const Stream& stream) {
  const LaunchShape shape = launch_shape(choose(params.shape, stream.gpu));
  dispatch_pack(params.shape.dtype, params.shape.aligned, [&]<class T, int kSize>() {
    launch<append<T, kSize>>(shape, stream, params, Divisor(items_per_head(params.shape)));
  });
}

}  // namespace kernrt::cache
