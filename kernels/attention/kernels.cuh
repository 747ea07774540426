// The launches that make up one run.
#pragma once

#include "kernels/attention/params.h"

namespace kernrt::attention {

void launch_short(const RunParams& params, const Stream& stream);
void launch_long(const RunParams& params, const Stream& stream);
void launch_long_sm90(const RunParams& params, const Stream& stream);
// Must follow a mainloop directly.
void launch_merge(const RunParams& params, const Stream& stream);

template <int kDim>
struct Tile;

template <class T, int kDim_, int kDimV_ = kDim_>
struct Head {
  using Element = T;
  static constexpr int kDim = kDim_, kDimV = kDimV_;
  using KeyTile = Tile<kDim>;
  using ValueTile = Tile<kDimV>;
};

// Calls `body.template operator()<Head>()`. This is the table of what the mainloops are compiled for.
template <class Body>
void dispatch_head(const Shape& shape, Body&& body) {
  dispatch_16bit(shape.dtype, [&]<class T>() {
    if (shape.head_dim == 64) return body.template operator()<Head<T, 64>>();
    if (shape.head_dim == 128) return body.template operator()<Head<T, 128>>();
    if (shape.head_dim == 192) return body.template operator()<Head<T, 192, 128>>();
    return body.template operator()<Head<T, 256>>();
  });
}

}  // namespace kernrt::attention
