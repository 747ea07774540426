// What the checks of build_tree, verify_chain and verify_tree share.
#pragma once

#include "ffi/ops/apart.h"
#include "kernels/speculation/params.h"

namespace kernrt::ffi {

// Of a tensor that is [batch, columns] or [batch]. Empty for an absent one.
inline speculation::IndexMatrix matrix_of(const Tensor& tensor) {
  return {tensor.indices(), tensor ? tensor.stride(0) : 0};
}

// If call.checks_values(): the same, where the host can read it.
inline speculation::IndexMatrix matrix_on_host(Call& call, const Tensor& tensor) {
  return {call.indices_on_host(tensor), tensor ? tensor.stride(0) : 0};
}

// Of a tensor whose last axis has an element for each node but `left_out`.
inline int32_t count_nodes(const Tensor& tensor, const char* axes, int left_out = 0) {
  tensor.expect_ndim(2, axes);
  require(tensor.size(1) >= 1 - left_out && tensor.size(1) <= speculation::kMaxNodes - left_out,
          tensor.name(), " has shape ", tensor.shape(), ", expected ", axes, " with ", 1 - left_out, " to ",
          speculation::kMaxNodes - left_out, " columns");
  return static_cast<int32_t>(tensor.size(1) + left_out);
}

inline void check_parent(int64_t parent, int32_t request, int32_t node) {
  require(speculation::is_parent_or_none(parent, node), "parents[", request, ", ", node, "] is ", parent,
          node == 0 ? ", expected -1 for the root" : ", expected an earlier node, or -1 for padding");
}

inline void expect_all_apart(const Call& call, std::initializer_list<Tensor> outputs,
                             std::initializer_list<Tensor> inputs) {
  for (const Tensor& output : outputs) {
    if (!output) continue;
    for (const Tensor& input : inputs) expect_apart(call, output, input);
  }
}

}  // namespace kernrt::ffi
