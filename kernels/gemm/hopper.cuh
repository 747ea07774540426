// The Hopper kernels, as the host sees them. They are spread over several files so that they compile in
// parallel.
#pragma once

#include "kernels/gemm/hopper_storage.cuh"

namespace kernrt::gemm {

constexpr Kind kind_of(const Arguments& arguments) {
  const Params& params = arguments.params;
  return {params.x.element,    params.weight.element,    method_of(params),
          params.x.transposed, params.weight.transposed, arguments.config.gated};
}

// False, with nothing launched, if the driver refuses to describe an operand.
bool run_hopper(const Params& params, const HopperConfig& config, const Stream& stream,
                const Gate& gate = {});

void launch_float16(const Arguments& arguments, const Stream& stream);
void launch_bfloat16(const Arguments& arguments, const Stream& stream);
void launch_8bit(const Arguments& arguments, const Stream& stream);
void launch_int4(const Arguments& arguments, const Stream& stream);
void launch_gated(const Arguments& arguments, const Stream& stream);

}  // namespace kernrt::gemm
