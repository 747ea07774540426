// The pieces of the long list's tasks that are cut. For batch invariance each cut moves to the nearest edge
// of a segment, which may leave a piece empty.
#pragma once

#include "kernels/attention/long_tasks.h"

namespace kernrt::attention {

struct RoomCuts {
  const Taker* takers;  // ends with one that marks the end of the line
  int32_t count;
  int64_t origin;

  KERNRT_HD int64_t start(int32_t taker) const { return origin + takers[taker].start; }
  KERNRT_HD int32_t taker_at(int64_t point) const {
    return first_where(count, [&](int32_t taker) { return start(taker + 1) > point; });
  }
};

class LongPieces {
 public:
  KERNRT_HD LongPieces(const PlanParams& params, const Cutter<RoomCuts>& cutter, int32_t first_task)
      : params_(params), cutter_(cutter), first_task_(first_task) {}

  // Whether a taker gets any of the tile at `position`, which it does not begin in.
  KERNRT_HD bool reaches(int32_t position, int32_t taker) const {
    MergeJob none;
    return cutter_.begins_by(position, taker) && !(cuts_segments() && piece(position, taker, none).is_idle());
  }

  // Comes before any piece is made. A tile that finds no room stays whole.
  template <class Team>
  KERNRT_HD void place_states(Team& team) const {
    if (!cuts_segments()) return;
    const StateRows rows(params_.shape, params_.config);
    States wanted;
    team.scan(
        cutter_.cuts.count, [&](int32_t taker) { return wanted = states_wanted(taker); },
        [&](int32_t taker, const States& before) {
          const bool narrow = wanted.narrow > 0;
          const int64_t first = narrow ? rows.narrow_begin + before.narrow : rows.wide_begin + before.wide,
                        count = wanted.narrow + wanted.wide;
          const bool fits = count > 0 && first + count <= (narrow ? rows.wide_begin : rows.end);
          params_.schedule.takers[taker].first_slot = fits ? static_cast<int32_t>(first) : kNone;
        });
  }

  // It has no `next` yet, and is idle if it is empty.
  KERNRT_HD WorkItem piece(int32_t position, int32_t taker, MergeJob& merge) const {
    WorkItem item = task_at(position);
    const KeyRange keys{item.key_begin, item.key_end};
    merge = cutter_.cut(item, rows_of(item), position, taker);
    if (!cuts_segments() || item.slot == kNone) return item;

    const int32_t first_slot = params_.schedule.takers[cutter_.first_taker(position) + 1].first_slot;
    if (first_slot == kNone) {
      merge = {};
      const int32_t middle = keys.begin + (keys.end - keys.begin) / 2;
      return item.key_begin <= middle && middle < item.key_end ? task_at(position) : idle_item();
    }
    const int32_t segment_keys = params_.config.segment_keys;
    item.key_begin = nearest_edge(item.key_begin, keys, segment_keys);
    item.key_end = nearest_edge(item.key_end, keys, segment_keys);
    item.slot = first_slot + (item.key_begin / segment_keys - keys.begin / segment_keys) * rows_of(item);
    if (merge.slots > 0) {
      merge.first_slot = first_slot;
      merge.slots = segments_in(keys, segment_keys);
    }
    return item.key_begin < item.key_end ? item : idle_item();
  }

 private:
  struct States {
    int64_t narrow, wide;  // rows
    KERNRT_HD States operator+(const States& other) const {
      return {narrow + other.narrow, wide + other.wide};
    }
  };

  KERNRT_HD WorkItem task_at(int32_t position) const {
    return whole_task(params_, first_task_ + position,
                      params_.schedule.long_spans[first_task_ + position].request_index);
  }

  KERNRT_HD int32_t rows_of(const WorkItem& item) const {
    return tile_rows(item, params_.shape.group(), kLongRows);
  }

  KERNRT_HD bool cuts_segments() const {
    return params_.config.segment_keys > 0 && params_.config.splits_long;
  }

  // The states that a tile needs, if this is its second taker and any of its cuts stays within it.
  KERNRT_HD States states_wanted(int32_t taker) const {
    const int32_t position = cutter_.first_position(taker), segment_keys = params_.config.segment_keys;
    if (position == kNone || cutter_.first_taker(position) != taker - 1) return {};
    const WorkItem item = task_at(position);
    const KeyRange keys{item.key_begin, item.key_end};
    for (const int32_t last = cutter_.last_taker(position); taker <= last; ++taker) {
      const int32_t edge =
          nearest_edge(keys.begin + cutter_.keys_left_at(position, taker), keys, segment_keys);
      if (edge == keys.begin || edge == keys.end) continue;
      const int64_t rows = int64_t{rows_of(item)} * segments_in(keys, segment_keys);
      return rows_of(item) <= StateRows::kMaxNarrowRows ? States{rows, 0} : States{0, rows};
    }
    return {};
  }

  const PlanParams& params_;
  const Cutter<RoomCuts>& cutter_;
  int32_t first_task_;
};

}  // namespace kernrt::attention
