#include <optional>

#include "kernels/gemm/gated.h"
#include "kernels/gemm/gated_linear.h"

namespace kernrt::gemm {
namespace {

std::optional<Gate> as_gate(const activation::Params& params) {
  if (params.out.inner_axes > 0) return {};
  return Gate{.input = params.input,
              .result = GateResult::kRounded,
              .out = params.out.data,
              .out_stride = params.out.outer_stride / size_of(params.shape.dtype)};
}

std::optional<Gate> as_gate(const quantize::Params<activation::GateInput>& params) {
  const quantize::Target& target = params.target;
  const bool is_given = target.scaling == quantize::Scaling::kGiven,
             has_blocks = target.scaling == quantize::Scaling::kPerGroup && target.group_size == kBlock;
  if (target.format != quantize::Format::kE4M3 || !(is_given || has_blocks) || target.out.inner_axes > 0 ||
      target.scales.inner_axes > 0)
    return {};
  return Gate{.input = params.input,
              .result = is_given ? GateResult::kByGivenScale : GateResult::kByGroups,
              .out = target.out.data,
              .out_stride = target.out.outer_stride,
              .scales = reinterpret_cast<float*>(target.scales.data),
              .scale_token_stride = target.scales.outer_stride / size_of(DType::kFloat32),
              .scale_block_stride = target.scale_stride,
              .given = target.given};
}

template <class Activation>
void run(const GatedLinearParams<Activation>& params, const Stream& stream) {
  const Params& product = params.product;
  const std::optional<Gate> gate = as_gate(params.activation);
  if (gate && pays_to_gate(product, *gate, stream.gpu) && run_gated(product, *gate, stream)) return;
  run_cuda(product, stream);
  run_cuda(params.activation, stream);
}

}  // namespace

void run_cuda(const GatedLinearParams<activation::Params>& params, const Stream& stream) {
  run(params, stream);
}

void run_cuda(const GatedLinearParams<quantize::Params<activation::GateInput>>& params,
              const Stream& stream) {
  run(params, stream);
}

}  // namespace kernrt::gemm
