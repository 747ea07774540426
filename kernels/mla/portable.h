// How the portable kernel divides a tile.
#pragma once

#include "kernels/attention/shape.h"

namespace kernrt::mla {

// The most with which two CTAs share an SM of an A100.
inline constexpr int32_t kPortableSharedBytes = 81 * 1024;

// The rows that one CTA takes. The queries and sums of 32 fill its registers.
inline int32_t portable_slab_rows(const attention::Shape& shape) {
  return shape.max_request_rows() <= 16 ? 16 : 32;
}

inline int32_t portable_ctas_per_sm(const attention::Shape&, int32_t shared_bytes_per_sm) {
  return shared_bytes_per_sm >= 2 * (kPortableSharedBytes + 1024) ? 2 : 1;
}

}  // namespace kernrt::mla
