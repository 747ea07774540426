// The layer's own launches on a GPU, and the choice among them.
#pragma once

#include "kernels/moe/steps.h"

namespace kernrt::moe {

// In one launch each token's CTA counts all the choices, so the work grows with the square of the tokens.
inline bool can_fuse_sort(const Choices& choices) { return choices.top_k <= kSortRound; }
inline bool prefers_fused_sort(const Choices& choices) {
  return choices.tokens <= 256 && choices.tokens * choices.top_k <= 4096;
}

// Both fill steps.inputs, reading each token once. The first follows the sort, and the second includes it.
void scatter(const LayerParams& params, const Steps& steps, const Stream& stream);
void sort_and_scatter(const LayerParams& params, const Steps& steps, const Stream& stream);

// From steps.both to steps.hidden, for the rows in use alone. The bits are those of the activations' own
// kernels, or of `gate_and_quantize`.
void activate(const Steps& steps, const Stream& stream);

}  // namespace kernrt::moe
