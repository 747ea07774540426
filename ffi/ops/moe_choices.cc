#include "ffi/ops/moe_choices.h"

#include "kernels/moe/sort.h"

namespace kernrt::ffi {

void ChoiceArguments::declare_ids(Declaration& op) const {
  op.input("expert_ids", expert_ids,
           "[tokens, top_k], int32 or int64, with any strides: each choice's expert, or -1 for none");
}

void ChoiceArguments::declare_map(Declaration& op) const {
  op.input("expert_map", expert_map,
           "[all experts], int32 or int64: the local expert for each id, or -1 to skip its choices")
      .optional();
}

moe::Choices ChoiceArguments::checked(int32_t local_experts) const {
  const IndexArray ids = expert_ids.indices(), map = expert_map.indices();
  expect_choices(expert_ids);
  if (expert_map) {
    require(expert_map.ndim() == 1 && expert_map.size(0) <= INT32_MAX, "expert_map has shape ",
            expert_map.shape(), ", expected [all experts]");
  }
  return {.ids = ids,
          .token_stride = expert_ids.stride(0),
          .tokens = static_cast<int32_t>(expert_ids.size(0)),
          .top_k = static_cast<int32_t>(expert_ids.size(1)),
          .expert_map = map,
          .experts = expert_map ? static_cast<int32_t>(expert_map.size(0)) : local_experts,
          .local_experts = local_experts};
}

void ChoiceArguments::check_values(Call& call, const moe::Choices& choices) const {
  if (!call.checks_values()) return;
  const IndexArray ids = call.indices_on_host(expert_ids), map = call.indices_on_host(expert_map);
  for (int32_t id = 0; expert_map && id < choices.experts; ++id) {
    require(map[id] >= moe::kSkipped && map[id] < choices.local_experts, "expert_map[", id, "] is ", map[id],
            ", expected -1 or one of ", choices.local_experts, " local experts");
  }
  for (int32_t token = 0; token < choices.tokens; ++token) {
    for (int32_t choice = 0; choice < choices.top_k; ++choice) {
      const int64_t id = ids.at_offset(token * choices.token_stride + choice * ids.stride);
      require(id >= moe::kSkipped && id < choices.experts, "expert_ids[", token, ", ", choice, "] is ", id,
              ", expected -1 or one of ", choices.experts, " experts");
    }
  }
}

void expect_choices(const Tensor& tensor) {
  tensor.expect_ndim(2, "[tokens, top_k]");
  require(greater(tensor.numel(), greater(tensor.size(0), tensor.size(1))) <= moe::kMaxSortedRows,
          tensor.name(), " has shape ", tensor.shape(), ", expected at most 2^30 choices");
}

moe::ChoiceWeights checked_weights(const Tensor& weights, const Tensor& choices) {
  if (!weights) return {};
  const DType dtype = weights.float_type();
  weights.expect_shape_of(choices);
  return {weights.data(), dtype, weights.stride(0), weights.stride(1)};
}

}  // namespace kernrt::ffi
