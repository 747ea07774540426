// The runs of tokens that share a weight matrix.
#pragma once

#include "kernels/gemm/params.h"

namespace kernrt::gemm {

// In place of a matrix: the tokens' results are zeros, or NaN (-1 in int32).
inline constexpr int32_t kPadding = -1, kBadMatrix = -2;

struct Segment {
  int32_t batch, first_token, tokens, matrix;
};

// Each batch; or else the padding before the groups, each group, and the padding after them.
KERNRT_HD int32_t segment_count(const Params& params) {
  return params.indptr ? params.groups + 2 : params.batches;
}

// Whatever the arrays hold, the tokens lie within x.
template <Via kVia = Via::kL1>
KERNRT_HD Segment segment_at(const Params& params, int32_t index) {
  if (!params.indptr) return {index, 0, params.tokens, index};
  auto entry = [](const IndexArray& array, int32_t at) { return array.at_offset<kVia>(at * array.stride); };
  const int32_t group = index - 1;
  const bool is_first = group < 0, is_last = group == params.groups;
  const int64_t first = is_first ? 0 : entry(params.indptr, group),
                last = !is_last                        ? entry(params.indptr, index)
                       : params.leaves_trailing_tokens ? 0
                                                       : params.tokens;
  const int64_t matrix = is_first || is_last     ? kPadding
                         : params.weight_indices ? entry(params.weight_indices, group)
                                                 : group;
  const int64_t begin = clamped<int64_t>(first, 0, params.tokens),
                end = clamped<int64_t>(last, begin, params.tokens);
  return {0, static_cast<int32_t>(begin), static_cast<int32_t>(end - begin),
          matrix < kPadding || matrix >= params.matrices ? kBadMatrix : static_cast<int32_t>(matrix)};
}

// The most tiles of `width` tokens that the segments can need, unless the indptr is malformed.
inline int64_t max_token_tiles(const Params& params, int32_t width) {
  if (!params.indptr) return params.batches * ceil_div<int64_t>(params.tokens, width);
  const int64_t used_segments = lesser(segment_count(params), params.tokens);
  return used_segments + (params.tokens - used_segments) / width;
}

}  // namespace kernrt::gemm
