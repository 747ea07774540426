// Checks the arrays that describe a batch, and launches the planner on them.
#pragma once

#include "ffi/ops/attention_spec.h"

namespace kernrt::ffi {

struct BlockPattern {
  Tensor indptr, indices;

  void declare(Declaration& op) const;
  // Returns the rows of blocks.
  int32_t checked_rows() const;
};

// Without kv_lens there is one request, with as many queries and keys as the bounds allow.
struct PlanInputs {
  Tensor kv_lens, qo_indptr, prefix_indptr, prefix_lens;
  BlockPattern blocks;

  void declare_lengths(Declaration& op) const;
  void declare_options(Declaration& op) const;
};

void launch_planner(const AttentionSpec& spec, const PlanInputs& inputs, void* workspace, Call& call);

}  // namespace kernrt::ffi
