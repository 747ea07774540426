// Which products the Hopper kernel can end with a gate, and for which that pays.
#pragma once

#include "kernels/gemm/choose.h"
#include "kernels/gemm/gated.h"

namespace kernrt::gemm {

// The product with the gate's `out` as its own. Copies take that as words of 16 bits, whatever it holds.
inline Params with_gate_out(Params params, const Gate& gate) {
  params.out = {.data = gate.out,
                .element = params.out.element,
                .token_stride = gate.result == GateResult::kRounded ? gate.out_stride : gate.out_stride / 2};
  return params;
}

inline bool has_gated_kernel(const Params& params, const Gate& gate) {
  if (params.x.transposed || params.weight.transposed) return false;
  if (gate.result == GateResult::kRounded) return is_16bit(params.weight.element) && params.alpha == 1.f;
  if (params.x.element != Element::kE4M3 || params.weight.element != Element::kE4M3 || gate.out_stride % 2)
    return false;
  if (gate.result == GateResult::kByGroups)
    return params.blocked && params.alpha == 1.f && !gate.input.interleaved;
  return !params.blocked && params.out.element == Element::kBFloat16;
}

inline bool suits_gate(const Params& params, const Gate& gate) {
  const bool has_whole_runs = params.columns > 0 && params.columns % gated_multiple(method_of(params)) == 0;
  return has_gated_kernel(params, gate) && has_whole_runs && params.batches == 1 && params.tokens > 0 &&
         !params.overrides.portable && params.overrides.split <= 1 && suits_hopper(params) &&
         can_stage(with_gate_out(params, gate));
}

// A product that would have split its depth cannot be gated. Block scales take the widest
// tile, which is slower for few tokens and can leave SMs idle.
inline bool prefers_gate(const Params& params, const Gpu& gpu) {
  if (!params.blocked) return possible_choice(params, gpu, false).split == 1;
  const int64_t tiles =
      int64_t{busy_segments(params)} * ceil_div(typical_tokens(params), 128) * (params.columns / 256);
  return typical_tokens(params) > 8 && tiles >= gpu.sm_count;
}

}  // namespace kernrt::gemm
