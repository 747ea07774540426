// Gated activation: each row holds gates and as many ups, and each pair gives one value.
#pragma once

#include "kernels/common/row_pipeline.h"

namespace kernrt::activation {

enum class Function { kSilu, kGelu, kGeluTanh, kClampedSwiglu };

struct GateInput {
  Function function;
  bool interleaved;    // gates and ups take turns; or else the gates come first
  float alpha, limit;  // of kClampedSwiglu
  int64_t width;       // of the result, and half that of `x`
  Rows x;
};

struct Params {
  RowShape shape;
  GateInput input;
  Rows out;
};

void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::activation
