// How the layer for few tokens shares out the weights of one projection.
//
// Rows go in pairs: a gate and its up, or two neighbours of `down`. An item is one piece of both rows of a
// pair. The choices that are not skipped are numbered in order, as slots. A CTA's items run through the
// pieces, then the pairs, then the slots, which is the order of memory.
#pragma once

#include "kernels/common/divisor.h"
#include "kernels/moe/few_tokens.h"

namespace kernrt::moe::few_tokens {

inline constexpr int kItemSumBytes = 2 * sizeof(float);

// One CTA's pairs, from the `first` of a list that has `width` for each slot.
struct Share {
  int32_t first, pairs, first_row;
  Divisor width;
};

struct Item {
  int32_t slot, row, piece;  // the first row of the two
};

struct Pass {
  Projection projection;
  const char* inputs;  // a row of x for each token, or of `hidden` for each slot
  int64_t input_bytes;
  int32_t row_bytes;
  int32_t pair_rows, second_row;  // from a pair's first row to the next pair's, and to its own second
  Divisor pieces, ctas;
  Divisor widths[2];                // of a share. The first `wider_ctas` have the second, which is one more
  int32_t wider_ctas;               // only of `down`
  int32_t scales_at, sums_at, end;  // in shared memory, which starts with the inputs

  // An equal part of all slots' gates.
  KERNRT_HD Share share_of_gates(int32_t cta, int32_t slots) const {
    const int32_t all = slots * widths[0].value(), each = ctas.quotient(all), rest = ctas.remainder(all);
    return {.first = cta * each + lesser(cta, rest), .pairs = each + (cta < rest), .width = widths[0]};
  }

  // The same columns of every slot, since they are summed.
  KERNRT_HD Share share_of_down(int32_t cta, int32_t slots) const {
    const Divisor& width = widths[cta < wider_ctas];
    return {.pairs = slots * width.value(),
            .first_row = 2 * (cta * widths[0].value() + lesser(cta, wider_ctas)),
            .width = width};
  }

  KERNRT_HD int32_t items_in(const Share& share) const { return share.pairs * pieces.value(); }

  int32_t items_for(int32_t bytes) const { return bytes / ceil_div(2 * row_bytes, pieces.value()); }

  KERNRT_HD Item item_at(const Share& share, int32_t index) const {
    const int32_t pair = share.first + pieces.quotient(index);
    return {.slot = share.width.quotient(pair),
            .row = share.first_row + share.width.remainder(pair) * pair_rows,
            .piece = pieces.remainder(index)};
  }

  KERNRT_HD const char* row_at(int32_t expert, int32_t row) const {
    const gemm::Operand& weight = projection.weight;
    return static_cast<const char*>(weight.data) + expert * weight.matrix_bytes + row * weight.line_bytes;
  }
};

// All but the rows' order and the widths. There are `pairs` to share out, each with `repeats` sets of sums.
inline Pass begin_pass(const Projection& projection, int32_t depth, int32_t inputs, int32_t pairs,
                       int32_t repeats, const FewTokensConfig& config) {
  const int32_t row_bytes = static_cast<int32_t>(row_bytes_of(projection, depth));
  const int32_t pieces = ceil_div(row_bytes, kPieceBytes), pair_bytes = repeats * pieces * kItemSumBytes;
  const int32_t sums_at = static_cast<int32_t>(staged_bytes_of(projection, depth, inputs));
  const int32_t least_ctas = ceil_div(pairs, (kMostFewSharedBytes - sums_at) / pair_bytes);
  const int32_t ctas = lesser(round_up(least_ctas, config.ctas), pairs);
  return {.projection = projection,
          .row_bytes = row_bytes,
          .pieces = Divisor(pieces),
          .ctas = Divisor(ctas),
          .scales_at = inputs * pieces * kPieceBytes,
          .sums_at = sums_at,
          .end = sums_at + ceil_div(pairs, ctas) * pair_bytes};
}

inline Pass gate_pass(const LayerParams& params, const FewTokensConfig& config) {
  const int32_t tokens = params.choices.tokens, pairs = tokens * params.choices.top_k * params.intermediate;
  Pass pass = begin_pass(params.gate_up, params.hidden, tokens, pairs, 1, config);
  pass.inputs = static_cast<const char*>(params.x);
  pass.input_bytes = 2 * params.x_stride;
  pass.pair_rows = params.gate.interleaved ? 2 : 1;
  pass.second_row = params.gate.interleaved ? 1 : params.intermediate;
  pass.widths[0] = Divisor(params.intermediate);
  return pass;
}

inline Pass down_pass(const LayerParams& params, const FewTokensConfig& config) {
  const int32_t choices = params.choices.tokens * params.choices.top_k, pairs = params.hidden / 2;
  Pass pass = begin_pass(params.down, params.intermediate, choices, pairs, choices, config);
  pass.inputs = static_cast<const char*>(params.scratch);
  pass.input_bytes = (gemm::is_fp8(params.down.weight.element) ? 4 : 2) * params.intermediate;
  pass.pair_rows = 2;
  pass.second_row = 1;
  for (int extra : {0, 1}) pass.widths[extra] = Divisor(pass.ctas.quotient(pairs) + extra);
  pass.wider_ctas = pass.ctas.remainder(pairs);
  return pass;
}

}  // namespace kernrt::moe::few_tokens
