// The CPU's counterpart of row_pipeline.cuh. A source is made from its input, a row's number and the width.
// peek(start, count) gives a vector of its results, and take(start, count) also makes the source's own
// writes.
#pragma once

#include "kernels/common/cpu_rows.h"
#include "kernels/common/row_pipeline.h"

namespace kernrt {

template <class Source, class Input>
void store_rows(const RowShape& shape, const Input& input, const Rows& out) {
  for_each_row(shape.rows, shape.width, [&](int32_t row) {
    const Source source(input, row, shape.width);
    auto* target = out.at<typename Source::Element>(row);
    simd::for_each_vector(shape.width, [&](int64_t start, int count) {
      simd::store(target + start, source.take(start, count), count);
    });
  });
}

}  // namespace kernrt
