#pragma once

#include "kernels/gemm/hopper_layout.h"

namespace kernrt::gemm {

inline Choice best_choice(const Params& params, const Gpu&) {
  const int32_t rows = params.indptr ? 2 * params.tokens / greater(params.groups, 1) + 8 : params.tokens;
  if (rows <= 32)
    return {TileClass::kNarrow64, rows, params.columns <= 4096 && !params.batch_invariant ? 2 : 1};
  return {TileClass::kWide128, rows, 1, Sharing::kTokens};
}

inline HopperConfig choose(const Params& params, const Gpu& gpu) {
  const Overrides& forced = params.overrides;
  Choice choice = best_choice(params, gpu);
  if (forced.tile > 0) choice.tile = static_cast<TileClass>((forced.tile - 1) % kTileClasses);
  if (forced.width > 0) choice.width = forced.width;
  if (forced.split > 0) choice.split = forced.split;
  if (forced.sharing > 0) choice.sharing = static_cast<Sharing>((forced.sharing - 1) % 3);
  return configure(params, gpu, made_possible(choice, params));
}

}  // namespace kernrt::gemm
