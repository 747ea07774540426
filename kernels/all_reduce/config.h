// How a GPU's all-reduce is divided. All ranks must agree, so it depends only on what they share.
//
// A lane is one CTA of each rank. It has memory and a count of exchanges of its own, so no lane waits for
// another, and calls of different sizes cannot write over each other.
#pragma once

#include "kernels/all_reduce/params.h"

namespace kernrt::all_reduce {

inline constexpr int kThreads = 512, kMaxLanes = 32;
inline constexpr int32_t kSlotPacks = 64 * 1024 / kPackBytes;  // that a lane sends one rank in an exchange

struct Config {
  int32_t row_packs, packs;
  int32_t lanes, lane_packs;
  bool two_shots;
  bool fuses_norm;  // a lane then has whole rows
};

// Ranks that share a GPU wait for each other, so all their CTAs must be resident together.
inline int32_t most_lanes(int32_t sm_count, int32_t ranks_on_gpu) {
  return clamped(sm_count / ranks_on_gpu, 1, kMaxLanes);
}

inline Config choose(const Params& params, int ranks, int32_t lanes) {
  // What NVLink moves in the time of an exchange, by its specified 450 GB/s and an assumed 2 us.
  constexpr int64_t kExchangeBytes = 900 * 1000;
  // A lane takes its rows in turn, so more of them are better spread over the GPU by a second launch.
  constexpr int32_t kMostFusedRows = 4;
  const RowShape& shape = params.shape;
  Config config{.row_packs = static_cast<int32_t>(ceil_div(shape.width * size_of(shape.dtype), kPackBytes)),
                .two_shots = takes_two_shots(params, ranks, kExchangeBytes),
                .fuses_norm = params.normalises() && shape.rows <= kMostFusedRows * lanes};
  config.packs = shape.rows * config.row_packs;
  config.lane_packs = config.fuses_norm ? ceil_div(shape.rows, lanes) * config.row_packs
                                        : round_up(ceil_div(config.packs, lanes), kThreads);
  config.lanes = ceil_div(config.packs, config.lane_packs);
  return config;
}

}  // namespace kernrt::all_reduce
