// How attention is cut up on a device, and which launches follow from that.
#pragma once

#include "kernels/attention/shape.h"

namespace kernrt::attention {

// Workspace and scratch are sized for this many CTAs at once, so that no size depends on the GPU.
inline constexpr int32_t kMaxCtas = 320;

// What the planner needs to divide the SMs between the two lists. All 0 where they run in turn.
struct Overlap {
  float long_step_ns, sm_bytes_per_ns, gpu_bytes_per_ns;
  int32_t short_ctas_per_sm;

  KERNRT_HD explicit operator bool() const { return short_ctas_per_sm > 0; }
};

struct Config {
  // A request with at most this many rows goes on the short list.
  int32_t short_rows;
  // KV heads that one short-list CTA takes side by side. Its warps that remain divide the keys.
  int32_t heads_per_cta;
  // Keys that a short-list CTA takes at once; cuts fall on multiples of this.
  int32_t short_step;
  // The short list is cut into this many equal shares. A worker is the CTAs that cover all KV heads.
  int32_t short_workers;
  // The fewest steps that are worth a worker.
  int32_t min_share;
  // If not 0, what a short-list item costs, in steps, however few the requests are.
  int32_t item_cost;

  // If not 0, each request has this many short-list workers of its own. They form a cluster, which merges
  // their results in shared memory, so a run is a single launch.
  int32_t cluster;

  bool hopper;        // which kernel runs the long list
  bool fp8_products;  // it multiplies in FP8, unless the run has a mask
  int32_t long_step, long_workers;
  bool splits_long;      // not where all requests are too short to repay a merge
  bool skips_keys;       // by a variant's limits, so a long tile may cost far less than the planner thinks
  int32_t segment_keys;  // for batch invariance on a GPU, and else 0. See segments.h
  Overlap overlap;
};

// What a run launches. It always has a mainloop, and whichever launch is last fills the unscheduled rows.
KERNRT_HD bool launches_short(const Shape& shape, const Config& config) {
  return shape.group() <= config.short_rows;
}

KERNRT_HD bool launches_long(const Shape& shape, const Config& config) {
  return shape.max_request_rows() > config.short_rows || !launches_short(shape, config);
}

KERNRT_HD bool merges_short(const Shape& shape, const Config& config) {
  return launches_short(shape, config) && config.cluster == 0;
}

KERNRT_HD bool merges_long(const Shape& shape, const Config& config) {
  return launches_long(shape, config) && config.splits_long;
}

KERNRT_HD bool launches_merge(const Shape& shape, const Config& config) {
  return merges_short(shape, config) || merges_long(shape, config);
}

// The short kernel's order of sums depends on the batch. It reads FP8 16 bytes at a time, straight into
// registers, where it cannot be rotated.
constexpr bool suits_short_kernel(const Shape& shape) {
  if (shape.invariant || shape.head_dim == kMaxHeadDim) return false;
  return !is_fp8(shape.kv_dtype) || (!shape.rotates && shape.has_whole_fp8_packs());
}

}  // namespace kernrt::attention
