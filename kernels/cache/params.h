// Copies each token's keys and values to its slot of a paged cache.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/rows.h"

namespace kernrt::cache {

inline constexpr int64_t kPadding = -1;

struct Shape {
  int32_t tokens, heads, k_dim, v_dim;
  DType dtype;
  bool aligned;  // all heads are whole, aligned packs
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

  KERNRT_HD bool has_slot(int64_t slot) const { return slot >= 0 && slot < slot_count; }
  KERNRT_HD Place place_of(int64_t slot) const { return {slot / page_size, slot % page_size}; }
};

void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::cache
