// The launches that make up one run.
#pragma once

#include "kernels/attention/params.h"

namespace kernrt::attention {

void launch_short(const RunParams& params, const Stream& stream);
void launch_long(const RunParams& params, const Stream& stream);
// Must follow one of the two directly.
void launch_merge(const RunParams& params, const Stream& stream);

// Calls `body.template operator()<T, kDim>()`. This is the table of what the mainloops are compiled for.
template <class Body>
void dispatch_head(const Shape& shape, Body&& body) {
  dispatch_16bit(shape.dtype, [&]<class T>() {
    if (shape.head_dim == 64) return body.template operator()<T, 64>();
    if (shape.head_dim == 128) return body.template operator()<T, 128>();
    return body.template operator()<T, 256>();
  });
}

}  // namespace kernrt::attention
