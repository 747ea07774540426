// A product that ends in a gated activation, in one launch. Its bits are those of the product followed by the
// activation's kernel, or by `gate_and_quantize`.
#pragma once

#include "kernels/activation/params.h"
#include "kernels/common/head_scale.h"
#include "kernels/gemm/params.h"

namespace kernrt::gemm {

// Each has a kernel for one kind of operand.
enum class GateResult {
  kRounded,       // in 16 bits, from 16 bits
  kByGroups,      // in e4m3 with a scale for each kBlock, from e4m3 with block scales
  kByGivenScale,  // in e4m3, from e4m3 with any other scales
};

// It goes with the Params of the product alone, whose `columns` count gates and ups. Of their `out` only the
// element matters: every value is rounded to it.
struct Gate {
  activation::GateInput input;  // but for its `x` and its `width`
  GateResult result;
  void* out;           // [tokens, columns / 2]
  int64_t out_stride;  // in elements
  float* scales;       // with kByGroups: [tokens, columns / 2 / kBlock]
  int64_t scale_token_stride, scale_block_stride;
  HeadScale given;
};

// Whether `run_gated` has a kernel for it. Of `out` and `scales` it looks at the alignment alone.
bool can_gate(const Params& params, const Gate& gate, const Gpu& gpu);

// Whether that kernel also beats separate launches.
bool pays_to_gate(const Params& params, const Gate& gate, const Gpu& gpu);

// False, with nothing launched, if it cannot. Tokens that have no matrix are left unwritten.
bool run_gated(const Params& params, const Gate& gate, const Stream& stream);

}  // namespace kernrt::gemm
