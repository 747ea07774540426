#pragma once

#include "kernels/norm/config.h"
#include "kernels/quantize/params.h"

namespace kernrt::quantize {

// A thread holds two packs, or four once that still leaves this many threads for each SM.
inline constexpr int kThreadsPerSmForFourPacks = 1024;
// Where a streamed row has no groups and needs no maximum, its teams take this many elements at a time.
inline constexpr int kStreamedRun = 1024;
inline constexpr int kMaxStreamedTiles = 1 << 16;

// How a row is cut into runs of elements that share a scale, and the threads that work on each run.
struct Teams {
  int64_t run_size, runs;
  int lanes;  // a power of two up to a warp that divides the row's lanes, or with kPerRow all of those
};

struct Config {
  RowLaunch launch;
  Teams teams;
};

// With kPerRow, the caller sets the lanes.
inline Teams teams_for(const RowShape& shape, const Target& target) {
  if (target.scaling == Scaling::kPerRow) return {shape.width, 1, 0};
  const int64_t size = target.scaling == Scaling::kPerGroup ? target.group_size : kStreamedRun;
  const int64_t packs = ceil_div(lesser(size, shape.width), shape.pack());
  return {size, greater<int64_t>(ceil_div(shape.width, size), 1),
          lanes_for(static_cast<int>(lesser<int64_t>(packs, 32)))};
}

// A kernel that holds its packs needs a group to be one pack in each lane of a team.
inline bool suits_held_packs(const RowShape& shape, const Target& target, const Teams& teams) {
  return target.scaling != Scaling::kPerGroup || teams.run_size == teams.lanes * shape.pack();
}

// For a norm, whose sum fixes the lanes.
inline Config choose_for_norm(const RowShape& shape, const Target& target, const Gpu& gpu) {
  RowLaunch launch = norm::choose(shape, gpu);
  Teams teams = teams_for(shape, target);
  const int lanes = launch.tiling.lanes;
  teams.lanes = target.scaling == Scaling::kPerRow ? lanes : lesser(teams.lanes, lanes);
  if (!suits_held_packs(shape, target, teams)) launch.held_packs = 0;
  return {launch, teams};
}

// For values that need no sum. A maximum has no order, so the launch may depend on the number of rows.
inline Config choose(const RowShape& shape, const Target& target, const Gpu& gpu) {
  // A scale for the tensor is written even if there are no rows.
  const int64_t rows = greater<int64_t>(shape.rows, target.scaling == Scaling::kPerTensor);
  const int64_t packs = shape.packs();
  const bool is_large = rows * (packs / 4) >= gpu.sm_count * kThreadsPerSmForFourPacks;
  Teams teams = teams_for(shape, target);

  if (target.scaling == Scaling::kPerRow) {
    const int held = is_large || packs > 2 * kMaxRowLanes ? 4 : 2;
    teams.lanes = lanes_for(static_cast<int>(lesser<int64_t>(ceil_div(packs, held), kMaxRowLanes)));
    const bool fits = shape.aligned && packs <= teams.lanes * held;
    return {{stack_rows(rows, teams.lanes, 1, gpu), fits ? held : 0}, teams};
  }
  if (shape.can_be_held() && suits_held_packs(shape, target, teams)) {
    const int held = is_large ? 4 : 2;
    const int64_t least_lanes = target.scaling == Scaling::kPerGroup ? teams.lanes : 1;
    return {{spread_items(rows, greater(ceil_div(packs, held), least_lanes), gpu), held}, teams};
  }
  const int64_t threads = lesser<int64_t>(teams.runs * teams.lanes, kMaxStreamedTiles * kRowCtaThreads);
  return {{spread_items(rows, threads, gpu), 0}, teams};
}

}  // namespace kernrt::quantize
