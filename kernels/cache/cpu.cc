#include <algorithm>

#include "kernels/cache/cpu_convert.h"
#include "kernels/cache/params.h"
#include "kernels/common/thread_pool.h"

namespace kernrt::cache {
namespace {

// Calls `body(token, place, head)` for the heads in [begin, end) of each token that has a slot.
template <class Body>
void for_each_head(const Params& params, int64_t begin, int64_t end, const Body& body) {
  for (int32_t token = 0; token < params.shape.tokens; ++token) {
    const int64_t slot = params.slots[token];
    if (!params.has_slot(slot)) continue;
    const Place place = params.place_of(slot);
    for (auto head = static_cast<int32_t>(begin); head < end; ++head) body(token, place, head);
  }
}

template <class T>
void copy_heads(const Params& params, int64_t begin, int64_t end) {
  for_each_head(params, begin, end, [&](int32_t token, Place place, int32_t head) {
    std::copy_n(params.k.at<T>(token, head), params.shape.k_dim, params.k_cache.at<T>(place, head));
    std::copy_n(params.v.at<T>(token, head), params.shape.v_dim, params.v_cache.at<T>(place, head));
  });
}

template <class T, class Stored>
void convert_heads(const Params& params, int64_t begin, int64_t end) {
  simd::vectorised([&] {
    for_each_head(params, begin, end, [&](int32_t token, Place place, int32_t head) {
      convert(params.k.at<T>(token, head), params.k_cache.at<Stored>(place, head), params.shape.k_dim,
              params.k_scale, head);
      convert(params.v.at<T>(token, head), params.v_cache.at<Stored>(place, head), params.shape.v_dim,
              params.v_scale, head);
    });
  });
}

}  // namespace

// Threads divide the heads and not the tokens, so that tokens which share a slot do not race.
void run_cpu(const Params& params) {
  const Shape& shape = params.shape;
  const int64_t grain = grain_for_rows_of(int64_t{shape.tokens} * (shape.k_dim + shape.v_dim));
  parallel_for(shape.heads, grain, [&](int64_t begin, int64_t end) {
    if (shape.is_copy)
      return dispatch_stored(shape.dtype, [&]<class T>() { copy_heads<T>(params, begin, end); });
    dispatch_conversion(shape,
                        [&]<class T, class Stored>() { convert_heads<T, Stored>(params, begin, end); });
  });
}

}  // namespace kernrt::cache
