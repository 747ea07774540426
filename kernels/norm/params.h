// RMS normalisation of each row, after adding a residual if there is one.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/rows.h"

namespace kernrt::norm {

struct Shape {
  int32_t rows;
  int64_t width;
  DType dtype;
  bool aligned;  // all rows are whole, aligned packs
};

struct Params {
  Shape shape;
  float eps, weight_offset;
  const void* weight;
  Rows x, out;
  Rows residual;  // may be empty; gains x, and their unrounded sum is what is normalised
};

void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::norm
