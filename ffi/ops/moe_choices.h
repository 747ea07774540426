// The arguments that say which experts the tokens have chosen, and with what weights.
#pragma once

#include "ffi/runtime/call.h"
#include "kernels/moe/layer.h"

namespace kernrt::ffi {

struct ChoiceArguments {
  Tensor expert_ids, expert_map;

  void declare_ids(Declaration& op) const;
  void declare_map(Declaration& op) const;
  moe::Choices checked(int32_t local_experts) const;
  // Raises for a bad id or entry of the map, if the call checks values.
  void check_values(Call& call, const moe::Choices& choices) const;
};

// That it is [tokens, top_k], and few enough to sort.
void expect_choices(const Tensor& tensor);

// `choices` is an array that has passed expect_choices. The weights may be absent.
moe::ChoiceWeights checked_weights(const Tensor& weights, const Tensor& choices);

}  // namespace kernrt::ffi
