#include "kernels/gemm/choose_gated.h"
#include "kernels/gemm/hopper.cuh"
#include "kernels/gemm/matvec.h"
#include "kernels/gemm/portable.h"

namespace kernrt::gemm {

void run_cuda(const Params& params, const Stream& stream) {
  if (params.batches == 0 || params.tokens == 0 || params.columns == 0) return;
  const Overrides& forced = params.overrides;
  const bool is_free = !forced.portable && !forced.tile && !forced.matvec;
  if (suits_matvec(params) && (forced.matvec || (is_free && prefers_matvec(params))))
    return run_matvec(params, configure_matvec(params, stream.gpu), stream);
  const bool tries_hopper = stream.gpu.arch == 90 && !params.overrides.portable && suits_hopper(params);
  if (!tries_hopper || !run_hopper(params, choose(params, stream.gpu), stream)) run_portable(params, stream);
}

bool can_gate(const Params& params, const Gate& gate, const Gpu& gpu) {
  return gpu.arch == 90 && suits_gate(params, gate);
}

bool pays_to_gate(const Params& params, const Gate& gate, const Gpu& gpu) {
  return can_gate(params, gate, gpu) && prefers_gate(params, gpu);
}

bool run_gated(const Params& params, const Gate& gate, const Stream& stream) {
  if (!can_gate(params, gate, stream.gpu)) return false;
  const Params stored = with_gate_out(params, gate);
  return run_hopper(stored, choose(stored, stream.gpu, true), stream, gate);
}

}  // namespace kernrt::gemm
