// The layer's launches, in order.
#include "kernels/gemm/gated.h"
#include "kernels/moe/few_tokens.h"
#include "kernels/moe/launches.h"

namespace kernrt::moe {
namespace {

bool is_chosen(int32_t forced, bool is_preferred) { return forced == 0 ? is_preferred : forced > 0; }

// Whether a test has forced something that only sorted rows can obey.
bool forces_steps(const Overrides& forced) {
  auto forces = [](const gemm::Overrides& product) {
    return product.portable || product.tile || product.width || product.sharing || product.ctas;
  };
  return forced.fuses_gate || forced.fuses_sort || forces(forced.gate_up) || forces(forced.down);
}

void run_experts(const LayerParams& params, const Steps& steps, const Stream& stream) {
  const Overrides& forced = params.overrides;
  const bool fuses_sort =
      can_fuse_sort(params.choices) && is_chosen(forced.fuses_sort, prefers_fused_sort(params.choices));
  if (fuses_sort) {
    sort_and_scatter(params, steps, stream);
  } else {
    run_cuda(steps.sort(), stream);
    scatter(params, steps, stream);
  }

  gemm::Params gate_up = steps.gate_up();
  gate_up.has_settled_groups = !fuses_sort;
  const SortedRows& hidden = steps.hidden;
  const gemm::Gate gate{.input = params.gate,
                        .result = gate_up.blocked ? gemm::GateResult::kByGroups : gemm::GateResult::kRounded,
                        .out = hidden.data,
                        .out_stride = hidden.pitch / size_of(hidden.dtype),
                        .scales = hidden.scales,
                        .scale_token_stride = hidden.groups,
                        .scale_block_stride = 1};
  const bool fuses_gate = is_chosen(forced.fuses_gate, gemm::pays_to_gate(gate_up, gate, stream.gpu));
  if (!fuses_gate || !gemm::run_gated(gate_up, gate, stream)) {
    gemm::run_cuda(gate_up, stream);
    activate(steps, stream);
  }

  gemm::Params down = steps.down();
  down.has_settled_groups = params.intermediate > 0;  // or else nothing was launched in between
  gemm::run_cuda(down, stream);
}

}  // namespace

void run_cuda(const LayerParams& params, const Stream& stream) {
  const Overrides& forced = params.overrides;
  if (suits_few_tokens(params) &&
      is_chosen(forced.few_tokens, !forces_steps(forced) && prefers_few_tokens(params)))
    return run_few_tokens(params, stream);
  const Steps steps(params);
  if (steps.rows() > 0) run_experts(params, steps, stream);
  run_cuda(steps.combine(), stream);
}

}  // namespace kernrt::moe
