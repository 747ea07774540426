// A whole layer of experts.
#pragma once

#include "kernels/activation/params.h"
#include "kernels/gemm/params.h"

namespace kernrt::moe {

inline constexpr int32_t kMaxExperts = 512;

// In place of an expert, or of a sorted row: the choice adds nothing, or it makes its token NaN.
inline constexpr int32_t kSkipped = -1, kBadExpert = -2;

// The experts that each token has chosen.
struct Choices {
  IndexArray ids;  // [tokens, top_k]
  int64_t token_stride;
  int32_t tokens, top_k;
  IndexArray expert_map;  // from ids to local experts; without it they are the same
  int32_t experts, local_experts;

  template <Via kVia = Via::kL1>
  KERNRT_HD int32_t local_expert(int32_t token, int32_t choice) const {
    return local_expert<kVia>(ids.at_offset<kVia>(token * token_stride + choice * ids.stride));
  }

  template <Via kVia = Via::kL1>
  KERNRT_HD int32_t local_expert(int64_t id) const {
    if (id < kSkipped || id >= experts) return kBadExpert;
    if (id >= 0 && expert_map) id = expert_map.at_offset<kVia>(id * expert_map.stride);
    return id < kSkipped || id >= local_experts ? kBadExpert : static_cast<int32_t>(id);
  }
};

// [tokens, top_k], 16-bit or fp32, with strides in elements.
struct ChoiceWeights {
  const void* data;
  DType dtype;
  int64_t token_stride, choice_stride;
};

// A matrix for each local expert: of the layer's dtype, or e4m3 with a scale for each block of 128 by 128.
struct Projection {
  gemm::Operand weight;
  gemm::Factors scale, bias;
};

// What a test or a sweep forces: 1 for yes, -1 for no. Zero leaves the choice to the layer.
struct Overrides {
  int32_t few_tokens = 0, fuses_gate = 0, fuses_sort = 0;
  gemm::Overrides gate_up, down;
};

// For each choice of a token, rounding to `dtype` after each line:
//   both   = x * gate_up + bias
//   hidden = the gated activation of both
//   result = hidden * down + bias
// Then out = the sum of weight * result in fp32, in the order of the choices. With FP8 weights, x and hidden
// are quantised to e4m3 in groups of 128, as `quantize` and `gate_and_quantize` do: hidden from its fp32
// value.
struct LayerParams {
  Choices choices;
  ChoiceWeights weights;
  DType dtype;
  int32_t hidden, intermediate;
  const void* x;
  void* out;                     // it may be x
  int64_t x_stride, out_stride;  // in elements
  Projection gate_up, down;      // 2 * intermediate rows of hidden, and hidden rows of intermediate
  activation::GateInput gate;    // but for its `x`
  bool batch_invariant;
  Overrides overrides;
  void* scratch;
};

void run_cpu(const LayerParams& params);
void run_cuda(const LayerParams& params, const Stream& stream);

}  // namespace kernrt::moe
