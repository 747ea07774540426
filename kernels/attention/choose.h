// Chooses a Config: a pure function of the shape and the bounds, never the lengths.
#pragma once

#include "kernels/attention/config.h"
#include "kernels/common/device.h"

namespace kernrt::attention {

// For tests and sweeps. Zero leaves a choice to `choose`.
struct Overrides {
  int32_t ctas = 0, heads_per_cta = 0, min_share = 0;
  int32_t cluster = 0;          // -1 for none
  int32_t portable = 0;         // 1 keeps Hopper off its own kernel
  int32_t sm_bytes_per_ns = 0;  // -1 runs the two lists in turn
};

inline bool suits_fp8_products(const Shape& shape) {
  return shape.q_dtype == DType::kE4M3 && shape.tile_dim() <= kMaxFp8Dim && shape.has_whole_fp8_packs() &&
         !shape.rotates && !shape.bends_scores && !shape.sparse && !shape.invariant;
}

inline Config choose_for_sms(const Shape& shape, int32_t sms, int32_t shared_bytes_per_sm,
                             const Overrides& overrides) {
  auto resident = [&](int32_t per_sm) {
    return overrides.ctas > 0 ? lesser(overrides.ctas, kMaxCtas / 2 * per_sm)
                              : lesser(sms, kMaxCtas / 2) * per_sm;
  };
  const int32_t ctas = resident(shared_bytes_per_sm >= 2 * (kShortSharedBytes + 1024) ? 2 : 1);
  const int32_t dim = shape.tile_dim();
  // The wide tile has the registers for small heads only, and is wasted where requests may be of any length.
  const bool wide =
      dim <= 128 && shape.max_request_rows() > 16 && (shape.max_request_rows() <= 64 || shape.group() > 16);
  const int32_t warps = short_warps(dim);
  int32_t heads_per_cta = 1;
  // Neighbouring heads make longer runs for memory, but more pieces to merge.
  const bool verifies = shape.max_qo_len > 1 && shape.max_request_rows() <= 64;
  const int64_t all_heads = int64_t{shape.batch} * shape.kv_heads;
  const bool has_short_runs =
      dim * size_of(shape.kv_dtype) <= 128 && all_heads * shape.max_keys_read() >= 1 << 19;
  const bool pairs_heads = all_heads >= (has_short_runs ? 128 : 512) && !verifies;
  const int32_t wanted_heads = overrides.heads_per_cta > 0 ? overrides.heads_per_cta : pairs_heads ? 2 : 1;
  while (2 * heads_per_cta <= lesser(wanted_heads, warps) && shape.kv_heads % (2 * heads_per_cta) == 0) {
    heads_per_cta *= 2;
  }
  return {
      .short_rows = !suits_short_kernel(shape) ? 0
                    : wide                     ? 32
                                               : 16,
      .heads_per_cta = heads_per_cta,
      .short_step = warps / heads_per_cta * short_warp_keys(dim, is_fp8(shape.kv_dtype)),
      .short_workers = greater(1, ctas / (shape.kv_heads / heads_per_cta)),
      .min_share = overrides.min_share > 0 ? overrides.min_share : 1,
      .long_step = 2 * portable_keys(dim),
      .long_workers = resident(dim <= 128 && shared_bytes_per_sm >= 164 * 1024 ? 2 : 1),
      .splits_long = shape.max_keys_read() > 512 && !shape.invariant,
  };
}

// Clusters save a launch, but cannot lend a short request's CTAs to a long one. So they serve only where even
// the longest request that the bounds allow loses nothing. Returns 0 elsewhere.
inline int32_t choose_cluster(const Shape& shape, const Config& config, const Gpu& gpu, int32_t wanted) {
  constexpr int32_t kMaxCluster = 8;
  constexpr int32_t kStepsAtOnce = 4;  // that one CTA takes in about the time of a launch
  if (wanted < 0 || shape.batch == 0 || shape.batch > config.short_workers || launches_long(shape, config))
    return 0;
  const int32_t steps = ceil_div(shape.max_keys_read(), config.short_step);
  const int32_t ctas_per_part = shape.batch * (shape.kv_heads / config.heads_per_cta);
  // Clusters of more than two do not all start at once where they would have to share SMs.
  const int32_t fitting =
      lesser(config.short_workers / shape.batch, greater(2, gpu.sm_count / ctas_per_part));
  const int32_t most = lesser(gpu.arch >= 90 ? kMaxCluster : 1, fitting);
  int32_t cluster = 1;
  while (2 * cluster <= most && cluster < (wanted > 0 ? wanted : steps)) cluster *= 2;
  return wanted > 0 || steps <= kStepsAtOnce * cluster ? cluster : 0;
}

inline void use_hopper_kernel(const Shape& shape, const Gpu& gpu, const Overrides& overrides,
                              Config& config) {
  config.hopper = true;
  config.fp8_products = suits_fp8_products(shape);
  config.long_step = config.fp8_products ? kFp8Keys : hopper_keys(shape.tile_dim());
  config.long_workers = lesser(config.long_workers, gpu.sm_count);
  // It reads keys as fast as memory gives them even for one row, so a lone request needs no second kernel.
  if (shape.batch == 1 && launches_long(shape, config)) config.short_rows = 0;
  if (!launches_long(shape, config) || !launches_short(shape, config) || overrides.sm_bytes_per_ns < 0)
    return;
  // Measured on an H100, with both kernels running.
  constexpr float kSmFlopsPerNs = 5800, kSmBytesPerNs = 58;
  const float step_flops =
      2 * kLongRows * config.long_step * (shape.tile_dim() + tile_dim_v(shape.tile_dim()));
  config.overlap = {
      .long_step_ns = step_flops / (config.fp8_products ? 1.5f * kSmFlopsPerNs : kSmFlopsPerNs),
      .sm_bytes_per_ns = overrides.sm_bytes_per_ns > 0 ? overrides.sm_bytes_per_ns : kSmBytesPerNs,
      .gpu_bytes_per_ns = 3100,
      .short_ctas_per_sm = 2};
}

// Longer segments would leave a lone decode fewer SMs, and shorter ones would cost prefill more folds.
inline void use_segments(const Shape& shape, int32_t step, Config& config) {
  constexpr int32_t kSegmentSteps = 16;
  config.segment_keys = kSegmentSteps * step;
  config.splits_long = shape.max_keys_read() > config.segment_keys;
}

inline Config choose(const Shape& shape, const Gpu& gpu, const Overrides& overrides = {}) {
  Config config = choose_for_sms(shape, gpu.sm_count, gpu.shared_bytes_per_sm, overrides);
  if (gpu.arch == 90 && !overrides.portable) use_hopper_kernel(shape, gpu, overrides, config);
  if (shape.invariant) use_segments(shape, config.long_step, config);
  config.cluster = choose_cluster(shape, config, gpu, overrides.cluster);
  if (config.cluster > 0) config.short_workers = shape.batch * config.cluster;
  return config;
}

// Not by the number of threads, so that the bits are the same however many there are.
inline Config choose_for_cpu(const Shape& shape, Overrides overrides = {}) {
  if (overrides.min_share == 0) overrides.min_share = 4;
  return choose_for_sms(shape, 32, INT32_MAX, overrides);
}

// The configuration that needs the most scratch.
inline Config choose_largest(const Shape& shape, Overrides overrides = {}) {
  overrides.ctas = 0;
  Config config = choose_for_sms(shape, kMaxCtas, INT32_MAX, overrides);
  if (shape.invariant) use_segments(shape, lesser(config.long_step, hopper_keys(shape.tile_dim())), config);
  return config;
}

}  // namespace kernrt::attention
