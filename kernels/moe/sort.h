// Sorts the tokens' choices by expert, in a stable order. A choice's number is token * top_k + choice.
#pragma once

#include "kernels/moe/layer.h"

namespace kernrt::moe {

// Sums of two row numbers stay within 32 bits.
inline constexpr int64_t kMaxSortedRows = 1 << 30;

// In `order` and `block_experts`.
inline constexpr int32_t kUnused = -1;

// The most rows that the choices can need, if each expert's are padded to whole blocks.
inline int64_t max_sorted_rows(int64_t choices, int64_t experts, int64_t block) {
  return (choices + lesser(choices, experts) * (block - 1)) / block * block;
}

// On a GPU each CTA places one chunk of the choices, a round at a time, and must know the experts' counts in
// the other chunks. Up to kMostRecounted choices it counts them itself, which saves a launch.
inline constexpr int32_t kSortRound = kMaxExperts, kMaxSortChunks = 128, kMostRecounted = 8192;

struct Chunks {
  int32_t size, count;
};

inline Chunks chunks_for(int32_t choices) {
  const int32_t size = round_up(greater(ceil_div(choices, kMaxSortChunks), 1), kSortRound);
  return {size, ceil_div(choices, size)};
}

inline int64_t sort_scratch_bytes(int32_t choices, int32_t experts) {
  return choices <= kMostRecounted ? 0 : int64_t{4} * chunks_for(choices).count * experts;
}

struct SortParams {
  Choices choices;
  Divisor top_k, block;  // the first is 1 if there are no choices
  int32_t* indptr;       // [local_experts + 1]
  int32_t* positions;    // [tokens, top_k]
  int64_t positions_stride;
  int32_t rows;            // of `order`
  int32_t* order;          // the layer needs neither this
  int32_t* block_experts;  // nor this
  int32_t* chunk_counts;   // scratch on a GPU, [chunks, local_experts]

  KERNRT_HD int32_t count() const { return choices.tokens * choices.top_k; }

  KERNRT_HD int32_t padded(int32_t unpadded) const {
    return block.quotient(unpadded + (block.value() - 1)) * block.value();
  }

  KERNRT_HD int64_t id_offset(int32_t number) const {
    return top_k.quotient(number) * choices.token_stride + top_k.remainder(number) * choices.ids.stride;
  }

  KERNRT_HD int32_t expert_of(int32_t number) const {
    return choices.local_expert(choices.ids.at_offset(id_offset(number)));
  }

  // A choice that has no expert gets the reason in place of a row.
  KERNRT_HD void record(int32_t number, int32_t expert, int32_t row) const {
    positions[top_k.quotient(number) * positions_stride + top_k.remainder(number)] = row;
    if (row < 0 || order == nullptr) return;
    order[row] = number;
    if (block.remainder(row) == 0) block_experts[block.quotient(row)] = expert;
  }
};

void run_cpu(const SortParams& params);
void run_cuda(const SortParams& params, const Stream& stream);

}  // namespace kernrt::moe
