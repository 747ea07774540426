#include <algorithm>

#include "kernels/cache/params.h"
#include "kernels/common/thread_pool.h"

namespace kernrt::cache {

// Threads divide the heads and not the tokens, so that tokens which share a slot do not race.
void run_cpu(const Params& params) {
  const Shape& shape = params.shape;
  const int64_t grain = grain_for_rows_of(int64_t{shape.tokens} * (shape.k_dim + shape.v_dim));
  dispatch_float(shape.dtype, [&]<class T>() {
    parallel_for(shape.heads, grain, [&](int64_t begin, int64_t end) {
      for (int32_t token = 0; token < shape.tokens; ++token) {
        const int64_t slot = params.slots[token];
        if (!params.has_slot(slot)) continue;
        const Place place = params.place_of(slot);
        for (auto head = static_cast<int32_t>(begin); head < end; ++head) {
          std::copy_n(params.k.at<T>(token, head), shape.k_dim, params.k_cache.at<T>(place, head));
          std::copy_n(params.v.at<T>(token, head), shape.v_dim, params.v_cache.at<T>(place, head));
        }
      }
    });
  });
}

}  // namespace kernrt::cache
