// Gated activation: the first half of each row, activated, times its second half.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/rows.h"

namespace kernrt::activation {

struct Shape {
  int32_t rows;
  int64_t width;  // of `out`, and half that of `x`
  DType dtype;
  bool aligned;  // all half rows are whole, aligned packs
};

struct Params {
  Shape shape;
  Rows x, out;
};

void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::activation
