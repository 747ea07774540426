// Which products the Hopper kernel can end with a gate, and for which that pays.
#pragma once

#include "kernels/gemm/choose.h"
#include "kernels/gemm/gated.h"

namespace kernrt::gemm {

// The product with the gate's `out` as its own. Copies take that as words of 16 bits, whatever it holds.
inline Params with_gate_out(Params params, const Gate& gate) {
  params.out = {.data = gate.out,
                .element = params.out.element,
                .token_stride = params.blocked ? gate.out_stride / 2 : gate.out_stride};
  return params;
}

inline bool suits_gate(const Params& params, const Gate& gate) {
  const bool has_kernel =
      params.blocked ? !gate.input.interleaved && gate.out_stride % 2 == 0 : is_16bit(params.weight.element);
  const bool is_plain = !params.x.transposed && !params.weight.transposed && params.alpha == 1.f;
  const bool has_whole_runs = params.columns > 0 && params.columns % (2 * gate_run(method_of(params))) == 0;
  return has_kernel && is_plain && has_whole_runs && params.batches == 1 && params.tokens > 0 &&
         !params.overrides.portable && params.overrides.split <= 1 && suits_hopper(params) &&
         can_stage(with_gate_out(params, gate));
}

// 16 bits keep the tile that they would have had, unless it splits the depth. Block scales take the widest,
// which is slower for few tokens and can leave SMs idle.
inline bool prefers_gate(const Params& params, const Gpu& gpu) {
  if (!params.blocked) return possible_choice(params, gpu, false).split == 1;
  const int64_t tiles =
      int64_t{busy_segments(params)} * ceil_div(typical_tokens(params), 128) * (params.columns / 256);
  return typical_tokens(params) > 8 && tiles >= gpu.sm_count;
}

}  // namespace kernrt::gemm
