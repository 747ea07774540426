// Chooses the Hopper kernel's tile, its width, the split of the depth and the pairing of CTAs.
#pragma once

#include <array>
#include <optional>
#include <utility>

#include "kernels/gemm/hopper_cost.h"

namespace kernrt::gemm {

// Calls `consider(width)` for the narrowest width that needs each number of tiles, down to where none could
// win.
template <class Consider>
void for_useful_widths(const Params& params, const TileShape& shape, Consider consider) {
  const bool coarse = is_coarse(params) || shape.tokens_are_rows();
  const int32_t tokens = typical_tokens(params);
  if (params.indptr) {
    // Room for groups of twice the mean.
    return consider(
        lesser(fitting_width(lesser(2 * lesser(tokens, shape.max_width) + 8, params.tokens), coarse),
               shape.max_width));
  }
  const int32_t widest = lesser(fitting_width(tokens, coarse), shape.max_width);
  const int32_t narrowest = tokens > 1024                                    ? shape.max_width / 2
                            : tokens <= 64 && !has_step_scales(shape.method) ? (tokens <= 32 ? 16 : 32)
                                                                             : 48;
  const int32_t least = lesser(widest, narrowest), step = coarse ? 64 : 16;
  for (int32_t width = widest; width >= least; width -= step) {
    if (width <= step || ceil_div(tokens, width) < ceil_div(tokens, width - step)) consider(width);
  }
}

// Many small groups are bound by memory alone. Narrow tiles then lose least at a launch's two ends.
inline std::optional<Choice> choice_for_small_groups(const Params& params, const Gpu& gpu) {
  const int32_t tokens = typical_tokens(params);
  const int64_t tiles = int64_t{busy_segments(params)} * ceil_div(params.columns, 128);
  if (!params.indptr || tokens > 32 || tiles < 4 * gpu.sm_count || is_coarse(params) ||
      method_of(params) == Method::kDequantised)
    return {};
  const int32_t width = lesser(fitting_width(2 * tokens + 8, false), 64);
  return Choice{width <= 16 ? TileClass::kNarrow128 : TileClass::kNarrow64, width};
}

inline Choice best_choice(const Params& params, const Gpu& gpu) {
  if (const std::optional<Choice> choice = choice_for_small_groups(params, gpu)) return *choice;
  const Method method = method_of(params);
  const int32_t tokens = typical_tokens(params);
  // Groups are counted on the GPU, where only CTAs that take many tiles can follow.
  const bool may_split = !params.batch_invariant && !params.indptr;
  Choice best{TileClass::kWide128, 64};
  float least_time = INFINITY;
  for (int index = 0; index < kTileClasses; ++index) {
    const auto tile = static_cast<TileClass>(index);
    const TileShape shape = shape_of(tile, method);
    if (!has_tile(tile, method, is_coarse(params)) ||
        (shape.ctas_per_sm > 1 && tokens > (params.indptr ? 16 : 256)))
      continue;
    for_useful_widths(params, shape, [&](int32_t width) {
      const int32_t token_tiles = ceil_div(tokens, width);
      const int64_t tiles =
          int64_t{busy_segments(params)} * token_tiles * ceil_div(params.columns, shape.columns());
      for (Sharing sharing : {Sharing::kNone, Sharing::kTokens, Sharing::kWeights}) {
        const int pair = sharing == Sharing::kNone ? 1 : 2;
        if (pair > 1 && (method == Method::kDequantised || tokens <= 16)) break;
        if (sharing == Sharing::kWeights && (params.indptr || token_tiles % 2)) break;
        for (int split : {1, 2, 3, 4, 6, 8}) {
          const bool fits = split * pair <= kMaxCluster && split <= count_steps(params) &&
                            tiles * split <= gpu.sm_count * shape.ctas_per_sm;
          if (split > 1 && !(may_split && fits)) break;
          if (split > 1 && width <= 16 && token_tiles > 1) break;  // it measured slower than one tile
          const Choice choice{tile, width, split, sharing};
          if (const float time = estimate_time(params, gpu, choice); time < least_time)
            best = choice, least_time = time;
        }
      }
    });
  }
  return best;
}

// The search takes several microseconds, and a model's layers repeat a few shapes. So each thread remembers
// its latest answers, under all that they depend on.
inline Choice remembered_choice(const Params& params, const Gpu& gpu) {
  const std::array<int32_t, 9> key = {
      params.tokens,
      params.likely_tokens,
      params.columns,
      params.depth,
      params.batches,
      params.indptr ? params.groups : -1,
      gpu.sm_count,
      static_cast<int32_t>(params.x.element) << 8 | static_cast<int32_t>(params.weight.element),
      params.blocked << 3 | params.x.transposed << 2 | params.batch_invariant << 1 |
          (params.weight.matrix_bytes != 0)};
  thread_local std::array<std::pair<std::array<int32_t, 9>, Choice>, 16> latest{};
  thread_local size_t searches = 0;
  for (const auto& [known, choice] : latest) {
    if (known == key) return choice;
  }
  return (latest[searches++ % latest.size()] = {key, best_choice(params, gpu)}).second;
}

// Another product follows a gated one at once. Under narrow tiles its CTAs start early, and evenly spread.
inline std::optional<Choice> choice_before_a_product(const Params& params) {
  if (params.indptr || params.blocked || params.tokens > 128) return {};
  if (params.tokens <= (is_16bit(params.x.element) ? 32 : 64))
    return Choice{TileClass::kNarrow64, params.tokens};
  const TileClass tile = params.tokens <= 64 ? TileClass::kNarrow64 : TileClass::kNarrow128;
  return Choice{tile, ceil_div(params.tokens, 2), 1, Sharing::kWeights};
}

inline Choice possible_choice(const Params& params, const Gpu& gpu, bool gated) {
  const Overrides& forced = params.overrides;
  Choice choice = remembered_choice(params, gpu);
  if (gated) choice = choice_before_a_product(params).value_or(choice);
  if (forced.tile > 0) choice.tile = static_cast<TileClass>((forced.tile - 1) % kTileClasses);
  if (forced.width > 0) choice.width = forced.width;
  if (forced.split > 0) choice.split = forced.split;
  if (forced.sharing > 0) choice.sharing = static_cast<Sharing>((forced.sharing - 1) % 3);
  if (gated) choice.split = 1;
  choice.gated = gated;
  return made_possible(choice, params);
}

inline HopperConfig choose(const Params& params, const Gpu& gpu, bool gated = false) {
  return configure(params, gpu, possible_choice(params, gpu, gated));
}

}  // namespace kernrt::gemm
