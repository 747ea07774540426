// What the Hopper kernel can run, and the configuration that follows from a choice of tile.
#pragma once

#include "kernels/gemm/hopper_config.h"

namespace kernrt::gemm {

inline bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

inline bool can_be_mapped(const Operand& operand, int32_t rows, int32_t depth) {
  const bool has_lines = operand.line_bytes > 0 || (operand.transposed ? depth : rows) == 1;
  return is_aligned(operand.data) && has_lines && operand.matrix_bytes >= 0 &&
         (operand.line_bytes | operand.matrix_bytes) % 16 == 0;
}

inline bool is_coarse(const Params& params) {
  return is_coarse(params.x.element, params.weight.element, params.x.transposed);
}

inline bool suits_hopper(const Params& params) {
  constexpr int64_t kMostUnits = INT32_MAX / kMaxCluster;
  const Factors& scale = params.weight_scale;
  if (params.blocked && (is_coarse(params) || (scale.row_stride != 0 && 1 << scale.row_shift != kBlock)))
    return false;
  return params.x.element != Element::kFloat32 && params.depth > 0 && has_narrow_strides(params) &&
         params.matrices > 0 &&
         max_token_tiles(params, 8) <= kMostUnits / ceil_div(params.columns, kBandColumns) &&
         can_be_mapped(params.x, params.tokens, params.depth) &&
         can_be_mapped(params.weight, params.columns, params.depth);
}

inline bool can_stage(const Params& params) {
  const Result<void*>& out = params.out;
  auto suits = [](int32_t size, int64_t stride) { return size == 1 || (stride > 0 && stride % 8 == 0); };
  const bool has_code = is_16bit(params.x.element) ? out.element == params.x.element : is_16bit(out.element);
  return has_code && !params.c.data && is_aligned(out.data) && params.columns % 8 == 0 &&
         suits(params.tokens, out.token_stride) && suits(params.batches, out.batch_stride);
}

inline int32_t count_steps(const Params& params) {
  return ceil_div(params.depth, is_16bit(params.weight.element) ? kBlock / 2 : kBlock);
}

struct Choice {
  TileClass tile;
  int32_t width, split = 1;
  Sharing sharing = Sharing::kNone;
  bool gated = false;
};

// The nearest that the kernel can run.
inline Choice made_possible(Choice choice, const Params& params) {
  const Method method = method_of(params);
  if (!has_tile(choice.tile, method, is_coarse(params), choice.gated)) {
    choice.tile = choice.gated                           ? TileClass::kWide256
                  : choice.tile == TileClass::kNarrow128 ? TileClass::kNarrow64
                                                         : TileClass::kWide128;
  }
  const TileShape shape = shape_of(choice.tile, method);
  choice.width =
      lesser(fitting_width(choice.width, is_coarse(params) || shape.tokens_are_rows()), shape.max_width);
  // Lanes read int4 stages themselves, and would each have to release them in both CTAs.
  if (method == Method::kDequantised) choice.sharing = Sharing::kNone;
  const int pair = choice.sharing == Sharing::kNone ? 1 : 2;
  choice.split = clamped(choice.split, 1, lesser(kMaxCluster / pair, count_steps(params)));
  return choice;
}

// That run at once. A cluster's CTAs share one of the GPU's groups of SMs, and how those are cut differs from
// card to card. These shares are fixed rather than asked of the driver, so that all H100s give the same bits.
inline int32_t resident_clusters(const Gpu& gpu, int ctas_per_sm, int cluster) {
  constexpr int kUsablePercent[kMaxCluster] = {100, 100, 88, 91, 83, 78, 75, 85};
  return greater(1, gpu.sm_count * ctas_per_sm * kUsablePercent[cluster - 1] / (100 * cluster));
}

inline int32_t shared_bytes_of(const TileShape& shape) {
  constexpr int kReservedBytes = 1024;  // for each CTA
  return (kMostSharedBytes + kReservedBytes) / shape.ctas_per_sm - kReservedBytes;
}

// Only the GPU knows the groups' sizes, so they count as equal.
inline int32_t busy_segments(const Params& params) {
  return params.indptr ? clamped(params.groups, 1, likely_tokens(params)) : params.batches;
}
inline int32_t typical_tokens(const Params& params) {
  return params.indptr ? ceil_div(likely_tokens(params), busy_segments(params)) : params.tokens;
}

inline int64_t bytes_of_weights(const Params& params) {
  const int64_t matrices = params.weight.matrix_bytes ? busy_segments(params) : 1;
  return matrices * (int64_t{params.columns} * params.depth * bits_of(params.weight.element) / 8);
}

// All but the stages.
inline HopperConfig divide_work(const Params& params, const Gpu& gpu, const Choice& choice) {
  HopperConfig config{.tile = choice.tile,
                      .shape = shape_of(choice.tile, method_of(params)),
                      .sharing = choice.sharing,
                      .width = choice.width,
                      .split = choice.split,
                      .steps = count_steps(params),
                      .gated = choice.gated,
                      .pair = choice.sharing == Sharing::kNone ? 1 : 2};
  config.column_units =
      ceil_div(params.columns, config.shape.columns() * (choice.sharing == Sharing::kTokens ? 2 : 1));
  config.units = static_cast<int32_t>(max_token_tiles(params, config.unit_width()) * config.column_units);
  config.staged_chunks = choice.split == 1 && can_stage(params);
  config.clusters = config.units;
  if (config.staged_chunks) {
    const int32_t most = resident_clusters(gpu, config.shape.ctas_per_sm, config.cluster());
    config.clusters =
        params.indptr ? lesser(most, config.units) : ceil_div(config.units, ceil_div(config.units, most));
    if (params.overrides.ctas > 0)
      config.clusters = lesser(ceil_div(params.overrides.ctas, config.cluster()), config.units);
  }
  return config;
}

inline void fit_stages(HopperConfig& config) {
  const TileShape& shape = config.shape;
  config.stage_bytes = shape.weight_bytes() + shape.token_lines() * config.width * kLineBytes;
  const Staging staging = staging_of(shape.method, config.gated);
  config.chunk_bytes =
      lesser(round_up(config.width, staging.least_tokens), kChunkTokens) * staging.line_bytes;
  config.stages_offset = shape.header_bytes() + shape.consumers * config.staged_chunks * config.chunk_bytes;
  config.stages = lesser(kMaxStages, (shared_bytes_of(shape) - config.stages_offset) / config.stage_bytes);
}

inline constexpr int64_t kMegabyte = 1 << 20;

// Of the weights, in one step of all the CTAs that begin on the first tokens.
inline int64_t step_bytes(const HopperConfig& config, int64_t segments) {
  const int64_t leaders = lesser<int64_t>(config.clusters, config.column_units * segments);
  return leaders * config.split * (config.sharing == Sharing::kTokens ? 2 : 1) * config.shape.weight_bytes();
}

// Nothing, unless they are one matrix without gaps.
inline Bytes dense_weights(const Params& params) {
  const Operand& weight = params.weight;
  const int64_t bytes = bytes_of_weights(params), lines = weight.transposed ? params.depth : params.columns;
  return weight.matrix_bytes == 0 && weight.line_bytes * lines == bytes ? Bytes{weight.data, bytes} : Bytes{};
}

inline Prefetches plan_prefetches(const HopperConfig& config, const Params& params) {
  // The predecessor of a layer's second product is its first, which memory bounds too.
  if (params.indptr) return {.early_steps = params.has_settled_groups ? 1 : 0};

  const bool is_int4 = config.shape.method == Method::kDequantised;
  const int64_t all_bytes = bytes_of_weights(params), ctas = int64_t{config.clusters} * config.cluster();
  const int64_t round_bytes = ctas * Scatter::kPieceBytes;
  // With a third in L2, its own rate is the bound.
  auto rounds_for = [&](int64_t bytes, const Scatter& of) {
    return static_cast<int32_t>((lesser(bytes, of.bytes() / 3) + round_bytes / 2) / round_bytes);
  };
  Prefetches prefetches{.own = Scatter(dense_weights(params)), .next = Scatter(params.next_weight)};
  int64_t early_bytes = lesser(12 * kMegabyte, all_bytes * 3 / 8);
  // Narrow CTAs start beside the predecessor's, whose loads would queue behind a long burst.
  if (config.shape.ctas_per_sm > 1) {
    constexpr int64_t kBytesPerCycle = 2000;  // a little more than memory gives
    early_bytes = lesser(early_bytes, (params.tokens <= 64 ? 3 : 6) * kMegabyte);
    // Larger weights measured slower with it. So did int4, which its instructions bound.
    if (all_bytes <= 128 * kMegabyte && !is_int4)
      prefetches.own_rounds = rounds_for(16 * kMegabyte, prefetches.own);
    prefetches.next_rounds = rounds_for((params.tokens <= 4 ? 16 : 8) * kMegabyte, prefetches.next);
    prefetches.pace = static_cast<int32_t>(round_bytes / kBytesPerCycle);
  }
  if (params.tokens <= 128) prefetches.last_rounds = rounds_for(6 * kMegabyte, prefetches.next);
  if (is_int4) early_bytes = 3 * kMegabyte;
  prefetches.early_steps = static_cast<int32_t>(
      lesser<int64_t>(ceil_div(early_bytes, step_bytes(config, params.batches)), kMaxStages));
  return prefetches;
}

// How the weights come from memory. None of this changes a bit of the result.
inline void pace_weights(HopperConfig& config, const Params& params) {
  const bool is_int4 = config.shape.method == Method::kDequantised;
  const int32_t tokens = typical_tokens(params);
  const bool shares_matrix = params.batches > 1 && params.weight.matrix_bytes == 0;
  config.streams_weights = !shares_matrix && tokens <= (params.indptr ? 128 : 320);
  config.fetches_256_bytes = config.split == 1 && !is_int4 && bytes_of_weights(params) >= 96 * kMegabyte;
  config.prefetches = plan_prefetches(config, params);

  // Memory slows down with more than this in flight. A gated product competes with the next one's prefetches.
  const int32_t least_stages = lesser(config.gated && !params.indptr ? 8 : 4, config.stages);
  if ((config.split == 1 || is_int4) && config.width <= 16 && tokens <= 16)
    config.stages = clamped<int32_t>(ceil_div(7 * kMegabyte, step_bytes(config, params.batches)),
                                     least_stages, config.stages);
  config.releases_early = config.stages <= 5 && config.width > 16;
}

inline HopperConfig configure(const Params& params, const Gpu& gpu, const Choice& choice) {
  HopperConfig config = divide_work(params, gpu, choice);
  const TileShape& shape = config.shape;
  config.stripe = greater(1, 2048 / config.unit_width());
  config.parts = Divisor(config.split);
  if (!params.indptr) {
    const int32_t token_units = ceil_div(params.tokens, config.unit_width());
    config.batch_units = Divisor(token_units * config.column_units);
    config.raster = raster_of<Divisor>(config, params.tokens, token_units);
  }

  const int32_t half_width = config.width < 16 ? config.width : config.width / 2;
  config.token_box = choice.sharing == Sharing::kTokens ? half_width : config.width;
  // A group's last tile should not load many of the next group's tokens.
  if (params.indptr && config.width % 16 == 0)
    config.token_box = lesser(config.token_box, config.width % 32 == 0 && config.width > 64 ? 32 : 16);
  config.weight_box = shape.columns() / (choice.sharing == Sharing::kWeights ? 2 : 1);
  if (params.x.transposed) config.token_box = 64;
  if (params.weight.transposed) config.weight_box = 64;
  config.token_boxes = Divisor(config.token_box);
  if (!params.indptr && !params.x.transposed)
    config.token_tail = ((params.tokens - 1) % config.raster.width + 1) % config.token_box;
  if (!params.weight.transposed) config.weight_tail = params.columns % config.weight_box;

  // Staging takes the room that whole stages leave.
  fit_stages(config);
  const int chunks =
      shape.tokens_are_rows() ? (config.gated ? 1 : 4) : shape.bands * ceil_div(config.width, kChunkTokens);
  for (HopperConfig larger = config; config.staged_chunks && config.staged_chunks < chunks; config = larger) {
    larger.staged_chunks *= 2;
    fit_stages(larger);
    if (larger.stages < lesser(config.stages, 5)) break;
  }

  pace_weights(config, params);

  // Runs beyond the depth need a scale of 0, or they could overflow.
  const bool has_whole_steps = params.depth % kBlock == 0;
  config.slots_per_step =
      has_whole_steps && (params.group_size % kBlock == 0 || params.group_size >= params.depth)
          ? 1
          : kBlock / kInt4Run;
  config.group_size = Divisor(greater(params.group_size, 1));
  return config;
}

}  // namespace kernrt::gemm
