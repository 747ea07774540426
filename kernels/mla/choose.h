// How latent attention is cut up on a device.
//
// A plan uses one of attention's two lists: the short one if every request fits a tile, and else the long
// one. A worker is a CTA for each slab of a tile's rows, all on the same items.
#pragma once

#include "kernels/attention/choose.h"
#include "kernels/mla/params.h"
#include "kernels/mla/portable.h"

namespace kernrt::mla {

using attention::Config;
using attention::Overrides;
using attention::Shape;

inline constexpr int32_t kBlockKeys = 64;
inline constexpr int32_t kHopperSlabRows = 64;

inline int32_t slabs_of(const Shape& shape, int32_t slab_rows) {
  return ceil_div(clamped(shape.max_request_rows(), 1, attention::kLongRows), slab_rows);
}

inline Config choose_for_workers(const Shape& shape, int32_t workers, const Overrides& overrides) {
  if (overrides.ctas > 0) workers = lesser(workers, overrides.ctas);
  const bool is_short = !shape.invariant && shape.max_request_rows() <= attention::kLongRows;
  Config config{.short_rows = is_short ? attention::kLongRows : 0,
                .heads_per_cta = 1,
                .short_step = kBlockKeys,
                .short_workers = is_short ? workers : 1,
                .min_share = greater(overrides.min_share, 1),
                .item_cost = shape.max_request_rows() > 32 ? 3 : 1,
                .long_step = kBlockKeys,
                .long_workers = is_short ? 1 : workers,
                .splits_long = shape.max_keys_read() > 4 * kBlockKeys};
  // The states of many heads take long to fold.
  if (shape.invariant)
    attention::use_segments(shape, shape.qo_heads > 32 ? 2 * kBlockKeys : kBlockKeys, config);
  return config;
}

// Scratch is sized for this many, so that it does not depend on the GPU.
inline int32_t most_workers(const Shape& shape) {
  return attention::kMaxCtas / (shape.max_request_rows() <= 32 ? 1 : 2 * slabs_of(shape, kHopperSlabRows));
}

inline Config choose(const Shape& shape, const Gpu& gpu, const Overrides& overrides = {}) {
  const bool hopper = gpu.arch == 90 && !overrides.portable;
  const int32_t workers = hopper ? gpu.sm_count / slabs_of(shape, kHopperSlabRows)
                                 : gpu.sm_count * portable_ctas_per_sm(shape, gpu.shared_bytes_per_sm) /
                                       slabs_of(shape, portable_slab_rows(shape));
  Config config = choose_for_workers(shape, clamped(workers, 1, most_workers(shape)), overrides);
  config.hopper = hopper;
  return config;
}

// Not by the number of threads, so that the bits are the same however many there are. The CPU never cuts an
// invariant tile.
inline Config choose_for_cpu(const Shape& shape, Overrides overrides = {}) {
  if (overrides.min_share == 0) overrides.min_share = 4;
  Config config = choose_for_workers(shape, 32, overrides);
  if (shape.invariant) config.segment_keys = 0, config.splits_long = false;
  return config;
}

// The configuration that needs the most scratch.
inline Config choose_largest(const Shape& shape) {
  return choose_for_workers(shape, most_workers(shape), {});
}

}  // namespace kernrt::mla
