// Stores each token's keys and values, divided by their scales, in its slot of a paged cache.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/head_scale.h"
#include "kernels/common/rows.h"

namespace kernrt::cache {

inline constexpr int64_t kPadding = -1;

struct Shape {
  int32_t tokens, heads, k_dim, v_dim;
  DType dtype, cache_dtype;  // the same, or else the cache's is FP8 and the other is not
  bool is_copy;              // one dtype, and no scale
  int alignment;             // in elements: a power of two that divides the address and size of every head
};

// A slot, as its page and its place in that page.
struct Place {
  int64_t page, offset;
};

// Either layout, by its strides in elements.
struct Pages {
  void* data;
  int64_t page_stride, offset_stride, head_stride;

  template <class T>
  KERNRT_HD T* at(Place place, int32_t head) const {
    return static_cast<T*>(data) + place.page * page_stride + place.offset * offset_stride +
           head * head_stride;
  }
};

struct Params {
  Shape shape;
  int64_t page_size, slot_count;
  Pages k_cache, v_cache;
  IntegerRows slots;
  Heads k, v;
  HeadScale k_scale, v_scale;

  KERNRT_HD bool has_slot(int64_t slot) const { return slot >= 0 && slot < slot_count; }
  KERNRT_HD Place place_of(int64_t slot) const { return {slot / page_size, slot % page_size}; }
};

// Calls `body.template operator()<T, Stored>()`, for a shape that is no copy.
template <class Body>
void dispatch_conversion(const Shape& shape, const Body& body) {
  dispatch_float(shape.dtype, [&]<class T>() {
    if (!is_fp8(shape.cache_dtype)) return body.template operator()<T, T>();
    dispatch_fp8(shape.cache_dtype, [&]<class Stored>() { body.template operator()<T, Stored>(); });
  });
}

void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::cache
