// What the CPU's row kernels share.
#pragma once

#include "kernels/common/simd.h"
#include "kernels/common/thread_pool.h"

namespace kernrt {

// Calls `body(row)` for each row, threaded and vectorised. `elements` is the work in one row.
template <class Body>
void for_each_row(int32_t rows, int64_t elements, const Body& body) {
  parallel_for(rows, grain_for_rows_of(elements), [&](int64_t begin, int64_t end) {
    simd::vectorised([&] {
      for (int64_t row = begin; row < end; ++row) body(static_cast<int32_t>(row));
    });
  });
}

// For the odd value whose type is known only at run time.
inline float read_float(const void* array, int64_t index, DType dtype) {
  return dispatch_float(
      dtype, [&]<class T>() -> float { return simd::load(static_cast<const T*>(array) + index, 1)[0]; });
}

}  // namespace kernrt
