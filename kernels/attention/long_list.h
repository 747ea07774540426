// Plans the long list.
//
// Tasks are dealt whole, a wave at a time and back and forth, until a wave would take some worker past its
// fair share. The rest are cut to fill each worker's remaining room.
#pragma once

#include "kernels/attention/long_pieces.h"

namespace kernrt::attention {

// What merging costs, in steps. A smaller imbalance is not worth a cut.
inline constexpr int32_t kMergeCost = 2;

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
    LongPieces(params_, cutter, dealt_).place_states(team);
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
    // Where costs are unknown, many tasks even out best if each worker gets some from everywhere.
    if (params_.config.skips_keys && tasks_ >= 4 * workers_) return ceil_div(tasks_, workers_);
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
    const LongPieces pieces(params_, cutter, dealt_);
    WorkItem item = pieces.piece(position, taker, merge);
    item.next = pieces.reaches(position + 1, taker) ? params_.config.long_workers + dealt_ + position + 1
                                                    : link_to_dealt(schedule_.takers[taker].worker);
    return item;
  }

  KERNRT_HD void write_taker(const Cutter<RoomCuts>& cutter, int32_t taker) const {
    const int32_t worker = schedule_.takers[taker].worker, position = cutter.first_position(taker);
    MergeJob merge{}, none;
    WorkItem item = position == kNone ? idle_item() : piece(cutter, position, taker, merge);
    if (item.is_idle() && position != kNone && cutter.begins_by(position + 1, taker))
      item = piece(cutter, position + 1, taker, none);
    schedule_.long_items[worker] = item.is_idle() ? first_dealt_item(worker) : item;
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
