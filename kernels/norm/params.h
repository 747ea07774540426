// Normalisation of each row.
#pragma once

#include "kernels/common/row_pipeline.h"

namespace kernrt::norm {

struct RmsInput {
  float eps, weight_offset, inverse_width;
  const void* weight;
  Rows x;
  Rows residual;  // may be empty; gains x, and their unrounded sum is what is normalised
};

struct RmsParams {
  RowShape shape;
  RmsInput input;
  Rows out;
};

struct LayerInput {
  float eps, inverse_width;
  const void* weight;
  const void* bias;  // may be null
  Rows x;
};

struct LayerParams {
  RowShape shape;
  bool has_fp32_weights;  // or else they have the dtype of x
  LayerInput input;
  Rows out;
};

// Calls `body.template operator()<T, kAdds>()`.
template <class Body>
void dispatch_rms(DType dtype, const RmsInput& input, const Body& body) {
  dispatch_float(dtype, [&]<class T>() {
    input.residual ? body.template operator()<T, true>() : body.template operator()<T, false>();
  });
}

// Calls `body.template operator()<T, Weight>()`.
template <class Body>
void dispatch_layer(const LayerParams& params, const Body& body) {
  dispatch_float(params.shape.dtype, [&]<class T>() {
    params.has_fp32_weights ? body.template operator()<T, float>() : body.template operator()<T, T>();
  });
}

void run_cpu(const RmsParams& params);
void run_cuda(const RmsParams& params, const Stream& stream);
void run_cpu(const LayerParams& params);
void run_cuda(const LayerParams& params, const Stream& stream);

}  // namespace kernrt::norm
