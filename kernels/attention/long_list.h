// Plans the long list.
//
// A task is one tile of one KV head. Tasks are ordered so that those which run together read the same K and
// V, and dealt whole, a wave at a time and back and forth, until a wave would take some worker past its fair
// share. The rest are cut to fill each worker's remaining room.
#pragma once

#include "kernels/attention/cutter.h"
#include "kernels/attention/params.h"

namespace kernrt::attention {

// K and V of this size stay in L2 while their tiles run.
inline constexpr int64_t kL2Bytes = 16 << 20;
// What merging costs, in steps. A smaller imbalance is not worth a cut.
inline constexpr int32_t kMergeCost = 2;

KERNRT_HD int32_t long_tiles(const PlanParams& params, const Request& request) {
  const int32_t rows = request.q_len * params.shape.group();
  return request.kv_len == kNone || rows <= params.config.short_rows ? 0 : ceil_div(rows, kLongRows);
}

// Within a request: groups of heads that fit L2, and within a group the longest tiles first.
KERNRT_HD WorkItem whole_task(const PlanParams& params, int32_t task, int32_t request_index) {
  const Shape& shape = params.shape;
  WorkItem item = idle_item();

  item.request = params.schedule.requests[request_index];
  const int64_t head_bytes =
      int64_t{greater(1, item.request.kv_len - item.request.first_key)} * shape.key_bytes();
  const auto together =
      static_cast<int32_t>(clamped<int64_t>(divide(kL2Bytes, head_bytes), 1, shape.kv_heads));
  const int32_t tiles = long_tiles(params, item.request),
                within = task - params.schedule.first_tasks[request_index];
  const int32_t first_head = within / (tiles * together) * together,
                heads = lesser(together, shape.kv_heads - first_head);
  const int32_t in_group = within - first_head * tiles;
  item.head = first_head + in_group % heads;
  item.row_begin = (tiles - 1 - in_group / heads) * kLongRows;
  const int32_t last_row = item.row_begin + tile_rows(item, shape.group(), kLongRows) - 1;
  const int32_t first_key = greater(
      item.request.first_key, dense_view(shape, item.request, item.row_begin / shape.group()).keys.begin);
  // Blocks lie at the same keys for every tile, as boxes of pages and batch invariance need.
  item.key_begin = first_key == 0 ? 0 : first_key - first_key % params.config.long_step;
  item.key_end = dense_view(shape, item.request, last_row / shape.group()).keys.end;
  return item;
}

// Fills schedule.long_spans, and returns the steps of all tasks.
template <class Team>
KERNRT_HD int64_t measure_long_list(const PlanParams& params, Team& team, int32_t tasks) {
  const Schedule& schedule = params.schedule;
  Span span;
  return team.scan(
      tasks,
      [&](int32_t task) {
        span.request_index =
            first_where(params.batch, [&](int32_t at) { return schedule.first_tasks[at] > task; }) - 1;
        const WorkItem item = whole_task(params, task, span.request_index);
        span.steps = steps_for(item.key_end - item.key_begin, params.config.long_step);
        return int64_t{span.steps};
      },
      [&](int32_t task, int64_t before) {
        schedule.long_spans[task] = {before, span.request_index, span.steps};
      });
}

struct RoomCuts {
  const Taker* takers;  // ends with one that marks the end of the line
  int32_t count;
  int64_t origin;

  KERNRT_HD int64_t start(int32_t taker) const { return origin + takers[taker].start; }
  KERNRT_HD int32_t taker_at(int64_t point) const {
    return first_where(count, [&](int32_t taker) { return start(taker + 1) > point; });
  }
};

// A few like tiles on more keys than L2 holds would each read them from memory, unless they are cut at the
// same keys and run in step. That is worth a few idle workers.
KERNRT_HD bool cuts_alike(const PlanParams& params, int32_t tasks, int64_t cost, int32_t workers) {
  const Shape& shape = params.shape;
  if (tasks <= shape.kv_heads || 2 * tasks > workers || 8 * (workers % tasks) > workers ||
      !params.config.splits_long)
    return false;
  const int64_t steps = params.schedule.long_spans[0].steps, alike = tasks * (steps + kItemCost);
  return steps * params.config.long_step * shape.key_bytes() * shape.kv_heads > kL2Bytes &&
         cost >= kMergeCost * workers && 16 * greater(alike - cost, cost - alike) <= cost;
}

class LongList {
 public:
  KERNRT_HD LongList(const PlanParams& params, int32_t tasks, int64_t cost, int32_t workers)
      : params_(params),
        schedule_(params.schedule),
        tasks_(tasks),
        cost_(cost),
        aligned_(cuts_alike(params, tasks, cost, workers)),
        workers_(aligned_ ? workers / tasks * tasks : workers),
        share_(greater<int64_t>(kMergeCost, divide(cost + workers_ - 1, workers_))) {}

  // Returns the number of merge jobs. Item `long_workers + task` is a task, or its first piece.
  template <class Team>
  KERNRT_HD int32_t plan(Team& team) {
    const int32_t launched = params_.config.long_workers;
    waves_ = team.scan(
                     workers_, [&](int32_t worker) { return Least{waves_that_fit(worker)}; }, [](auto...) {})
                 .value;
    dealt_ = static_cast<int32_t>(lesser<int64_t>(tasks_, int64_t{waves_} * workers_));

    int64_t room;
    const Room total = team.scan(
        launched,
        [&](int32_t worker) {
          room = worker < workers_ && dealt_ < tasks_ ? room_of(worker) : 0;
          return Room{room, room > 0};
        },
        [&](int32_t worker, const Room& before) {
          if (room > 0) schedule_.takers[before.takers] = {before.steps, worker};
          if (room == 0) schedule_.long_items[worker] = first_dealt_item(worker);
          if (worker == launched - 1)
            schedule_.takers[before.takers + (room > 0)] = {before.steps + room, kNone};
        });

    const int64_t slack =
        params_.config.splits_long ? lesser<int64_t>(kMergeCost, share_ / 4) + share_ / 128 : INT32_MAX;
    const Cutter<RoomCuts> cutter{
        schedule_.long_spans + dealt_,
        tasks_ - dealt_,
        params_.config.long_step,
        kItemCost,
        slack,
        {schedule_.takers, total.takers, dealt_ < tasks_ ? schedule_.long_spans[dealt_].start : 0}};
    team.for_each(total.takers + tasks_, [&](int32_t index) {
      if (index < total.takers) return write_taker(cutter, index);
      const int32_t task = index - total.takers, position = task - dealt_;
      MergeJob none;
      schedule_.long_items[launched + task] =
          position < 0 ? dealt_item(task) : piece(cutter, position, cutter.first_taker(position), none);
    });
    return total.takers;
  }

 private:
  struct Least {
    int32_t value = INT32_MAX;
    KERNRT_HD Least operator+(const Least& other) const { return {lesser(value, other.value)}; }
  };

  struct Room {
    int64_t steps;
    int32_t takers;
    KERNRT_HD Room operator+(const Room& other) const { return {steps + other.steps, takers + other.takers}; }
  };

  KERNRT_HD int32_t dealt_cost(int32_t worker, int32_t wave) const {
    const int32_t task = wave * workers_ + (wave % 2 ? workers_ - 1 - worker : worker);
    return task < tasks_ ? kItemCost + schedule_.long_spans[task].steps : 0;
  }

  // No early exit, so that the loads do not wait for each other.
  KERNRT_HD int32_t waves_that_fit(int32_t worker) const {
    int64_t load = 0;
    int32_t fitting = 0;
    for (int32_t wave = 0; wave < ceil_div(tasks_, workers_); ++wave) {
      load += dealt_cost(worker, wave);
      fitting += load <= share_ + kMergeCost + share_ / 32;
    }
    return fitting;
  }

  KERNRT_HD int64_t room_of(int32_t worker) const {
    if (aligned_ && waves_ == 0)
      return divide((worker + 1) * cost_, workers_) - divide(worker * cost_, workers_);
    int64_t load = 0;
    for (int32_t wave = 0; wave < waves_; ++wave) load += dealt_cost(worker, wave);
    return greater<int64_t>(0, share_ - load);
  }

  KERNRT_HD int32_t link_to_dealt(int32_t task) const {
    return task < dealt_ ? params_.config.long_workers + task : kNone;
  }

  KERNRT_HD WorkItem dealt_item(int32_t task) const {
    WorkItem item = whole_task(params_, task, schedule_.long_spans[task].request_index);
    item.next =
        link_to_dealt(task + 2 * (workers_ - task % workers_) - 1);  // its mirror image in the next wave
    return item;
  }

  KERNRT_HD WorkItem first_dealt_item(int32_t worker) const {
    return worker < lesser(workers_, dealt_) ? dealt_item(worker) : idle_item();
  }

  // A worker does its pieces first, and then its whole tasks.
  KERNRT_HD WorkItem piece(const Cutter<RoomCuts>& cutter, int32_t position, int32_t taker,
                           MergeJob& merge) const {
    const int32_t task = dealt_ + position;
    WorkItem item = whole_task(params_, task, cutter.spans[position].request_index);
    merge = cutter.cut(item, tile_rows(item, params_.shape.group(), kLongRows), position, taker);
    item.next = cutter.begins_by(position + 1, taker) ? params_.config.long_workers + task + 1
                                                      : link_to_dealt(schedule_.takers[taker].worker);
    return item;
  }

  KERNRT_HD void write_taker(const Cutter<RoomCuts>& cutter, int32_t taker) const {
    const int32_t worker = schedule_.takers[taker].worker, position = cutter.first_position(taker);
    MergeJob merge{};
    schedule_.long_items[worker] =
        position == kNone ? first_dealt_item(worker) : piece(cutter, position, taker, merge);
    schedule_.long_merges[taker] = merge;
  }

  const PlanParams& params_;
  const Schedule& schedule_;
  int32_t tasks_;
  int64_t cost_;
  bool aligned_;
  int32_t workers_;
  int64_t share_;
  int32_t waves_ = 0, dealt_ = 0;
};

}  // namespace kernrt::attention
