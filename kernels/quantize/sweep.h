// How the threads of kPartialMaxima CTAs visit each item of a tensor once. An item is a pack, or an element
// where rows are not aligned. Thread t takes items t, t + threads, ... in C order.
#pragma once

#include "kernels/quantize/params.h"

namespace kernrt::quantize {

inline constexpr int kSweepLoadsInFlight = 4;

struct Sweep {
  struct Place {
    int64_t row, item;
  };

  int64_t items;  // in a row
  int32_t rows;
  int cta_threads;
  Divisor first_items;  // `items`, as far as the threads' numbers can tell
  Place step;

  explicit Sweep(const RowShape& shape)
      : items(greater<int64_t>(shape.width / pack_size(shape.dtype, shape.aligned), 1)),
        rows(shape.width > 0 ? shape.rows : 0),
        cta_threads(rows * items > kPartialMaxima * kRowCtaThreads * kSweepLoadsInFlight ? kMaxRowLanes
                                                                                         : kRowCtaThreads),
        first_items(static_cast<int32_t>(lesser<int64_t>(items, threads()))),
        step{threads() / items, threads() % items} {}

  int threads() const { return kPartialMaxima * cta_threads; }

  KERNRT_HD Place start(int32_t thread) const {
    return {first_items.quotient(thread), first_items.remainder(thread)};
  }

  KERNRT_HD bool has(Place place) const { return place.row < rows; }

  KERNRT_HD Place next(Place place) const {
    const bool wraps = place.item + step.item >= items;
    return {place.row + step.row + wraps, place.item + step.item - (wraps ? items : 0)};
  }
};

}  // namespace kernrt::quantize
