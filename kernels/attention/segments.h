// Batch invariance on a GPU.
//
// A request's keys are divided into segments at the multiples of config.segment_keys. Each has a softmax of
// its own, and a row's result is the fold of those states from first to last. So it does not matter who takes
// which: the CTA of a whole tile folds as it goes, while the pieces of a cut tile store every state for the
// merge.
#pragma once

#include "kernels/attention/schedule.h"

namespace kernrt::attention {

// In place of a slot: a whole tile's first segment, a later one, and its last. One of a single segment has
// kNone.
inline constexpr int32_t kOpensFold = -2, kExtendsFold = -3, kClosesFold = -4;

// The scratch's rows of states: a tile for each worker's fold, and then those of cut tiles. The tiles of
// decodes have rows of their own there, or a prompt could leave a long decode no room to be cut.
struct StateRows {
  static constexpr int32_t kMaxNarrowRows = 16;

  int32_t tile, narrow_begin, wide_begin, end;

  StateRows() = default;

  KERNRT_HD StateRows(const Shape& shape, const Config& config)
      : tile(lesser(kLongRows, shape.max_request_rows())),
        narrow_begin(round_up(config.long_workers * tile, 2)),
        wide_begin(narrow_begin + (config.splits_long ? 1 << 14 : 0)),
        end(wide_begin + (config.splits_long && tile > kMaxNarrowRows ? 1 << 15 : 0)) {}
};

KERNRT_HD int32_t segments_in(KeyRange keys, int32_t segment_keys) {
  return ceil_div(keys.end, segment_keys) - keys.begin / segment_keys;
}

// The place nearest to `key` where a tile on `keys` may be cut.
KERNRT_HD int32_t nearest_edge(int32_t key, KeyRange keys, int32_t segment_keys) {
  const int32_t start = key - key % segment_keys;
  const int32_t before = greater(start, keys.begin), after = lesser(start + segment_keys, keys.end);
  return key - before <= after - key ? before : after;
}

// Narrows item `index` of the long list to the segment after its first `done`. If more follow, `next` leads
// back to the item.
KERNRT_HD void narrow_to_segment(WorkItem& item, int32_t index, int32_t done, int32_t group,
                                 int32_t segment_keys) {
  const int32_t start = (item.key_begin / segment_keys + done) * segment_keys;
  const bool is_last = item.key_end - start <= segment_keys;
  item.key_begin = greater(item.key_begin, start);
  if (item.slot != kNone) {
    item.slot += done * tile_rows(item, group, kLongRows);
  } else if (done > 0) {
    item.slot = is_last ? kClosesFold : kExtendsFold;
  } else if (!is_last) {
    item.slot = kOpensFold;
  }
  if (is_last) return;
  item.key_end = start + segment_keys;
  item.next = index;
}

}  // namespace kernrt::attention
