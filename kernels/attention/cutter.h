// Lays tiles end to end and cuts them among takers, so that each gets exactly the load that it has room for.
#pragma once

#include "kernels/attention/schedule.h"

namespace kernrt::attention {

// What starting and finishing an item costs, in steps.
inline constexpr int32_t kItemCost = 1;

// Even a tile with no keys takes a step.
KERNRT_HD int32_t steps_for(int32_t keys, int32_t step) { return greater(1, ceil_div(keys, step)); }

// The first index in [0, count) at which a monotone predicate holds, or count.
template <class Predicate>
KERNRT_HD int32_t first_where(int32_t count, Predicate holds) {
  int32_t low = 0;
  while (low < count) {
    const int32_t middle = (low + count) / 2;
    if (holds(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// The GPU divides 32-bit numbers several times as fast.
KERNRT_HD int64_t divide(int64_t dividend, int64_t divisor) {
  if ((dividend | divisor) >> 32) return dividend / divisor;
  return static_cast<uint32_t>(dividend) / static_cast<uint32_t>(divisor);
}

// `Cuts` has start(taker), the point on the line where a taker's load begins, and its inverse
// taker_at(point).
template <class Cuts>
struct Cutter {
  const Span* spans;
  int32_t count;
  int32_t step;  // keys
  int32_t item_cost;
  // A cut within this many steps of a tile's edge moves to the edge: a sliver would cost more than it
  // balances.
  int64_t slack;
  Cuts cuts;

  // The taker that gets a tile's first piece.
  KERNRT_HD int32_t first_taker(int32_t position) const { return cuts.taker_at(first_point(position)); }

  KERNRT_HD int32_t last_taker(int32_t position) const { return cuts.taker_at(last_point(position)); }

  // The tile that a taker begins in, or kNone if it gets nothing.
  KERNRT_HD int32_t first_position(int32_t taker) const {
    const int64_t start = cuts.start(taker);
    const int32_t position = first_where(count, [&](int32_t at) { return last_point(at) >= start; });
    return begins_by(position, taker) ? position : kNone;
  }

  // Whether there is a tile at `position` that begins with this taker or an earlier one.
  KERNRT_HD bool begins_by(int32_t position, int32_t taker) const {
    return position < count && first_point(position) < cuts.start(taker + 1);
  }

  // Narrows `item`, a whole tile of `rows` rows, to a taker's piece. Returns the taker's merge job, if any.
  KERNRT_HD MergeJob cut(WorkItem& item, int32_t rows, int32_t position, int32_t taker) const {
    const int32_t first = first_taker(position), last = last_taker(position);

    const int32_t origin = item.key_begin;
    if (taker != first) item.key_end = origin + keys_left_at(position, taker);
    if (taker != last) item.key_begin = origin + keys_left_at(position, taker + 1);
    // Slots first + first to first + last are free: the next tile that is cut begins at taker `last` or
    // later.
    item.slot = first == last ? kNone : first + taker;
    if (taker == first) return {};
    return {.q_begin = item.request.q_begin,
            .head = item.head,
            .row_begin = item.row_begin,
            .rows = rows,
            .first_slot = 2 * first,
            .slots = last - first + 1,
            .share = taker - first - 1,
            .shares = last - first};
  }

  // For this taker and those after it. Later takers get earlier keys. One that goes from a tile to the next
  // then starts on a first key and ends on a last one, in step with the takers of other tiles of the same K
  // and V, which L2 serves.
  KERNRT_HD int32_t keys_left_at(int32_t position, int32_t taker) const {
    return static_cast<int32_t>(first_step(position) + spans[position].steps - cuts.start(taker)) * step;
  }

  KERNRT_HD int64_t first_step(int32_t position) const {
    return spans[position].start + (position + 1) * item_cost;
  }

  // The takers at these two points, and those between, share the tile.
  KERNRT_HD int64_t first_point(int32_t position) const {
    return first_step(position) + lesser<int64_t>(slack, spans[position].steps - 1);
  }
  KERNRT_HD int64_t last_point(int32_t position) const {
    return greater(first_point(position), first_step(position) + spans[position].steps - 1 - slack);
  }
};

}  // namespace kernrt::attention
