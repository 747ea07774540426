// The launches that make up one run, and the table of what the mainloops are compiled for.
#pragma once

#include "kernels/attention/params.h"

namespace kernrt::attention {

enum class Variant {
  kPlain,    // windows, sinks, padded heads and scales from the host
  kGeneral,  // every option. The long kernels widen FP8 in shared memory
  kFp8,      // K and V stay FP8 in shared memory
};

template <Variant kVariant>
void launch_short(const RunParams& params, const Stream& stream);
template <Variant kVariant>
void launch_long(const RunParams& params, const Stream& stream);
template <Variant kVariant>
void launch_long_sm90(const RunParams& params, const Stream& stream);
void launch_long_fp8_sm90(const RunParams& params, const Stream& stream);
// Must follow a mainloop directly.
void launch_merge(const RunParams& params, const Stream& stream);
// Fills scratch.queries for the requests of at most `most_rows`.
void launch_query_staging(const RunParams& params, int32_t most_rows, const Stream& stream);

template <int kDim>
struct Tile;

template <class T, Variant kVariant, int kDim_, int kDimV_ = tile_dim_v(kDim_)>
struct Head {
  using Element = T;
  static constexpr int kDim = kDim_, kDimV = kDimV_;
  static constexpr bool kGeneral = kVariant != Variant::kPlain, kFp8 = kVariant == Variant::kFp8;
  using KeyTile = Tile<kFp8 ? kDim / 2 : kDim>;
  using ValueTile = Tile<kFp8 ? kDimV / 2 : kDimV>;
};

// Calls `body.template operator()<Head>()`. Head size 512 exists for the kernels that give `kPassColumns`.
template <Variant kVariant, int kPassColumns = 0, class Body>
void dispatch_head(const Shape& shape, Body&& body) {
  const int32_t dim = shape.tile_dim();

  dispatch_16bit(shape.dtype, [&]<class T>() {
    if (dim == 64) return body.template operator()<Head<T, kVariant, 64>>();
    if (dim == 128) return body.template operator()<Head<T, kVariant, 128>>();
    if (dim == 192) return body.template operator()<Head<T, kVariant, 192>>();
    if constexpr (kVariant == Variant::kGeneral && kPassColumns > 0) {
      if (dim == kMaxHeadDim) return body.template operator()<Head<T, kVariant, kMaxHeadDim, kPassColumns>>();
    }
    return body.template operator()<Head<T, kVariant, 256>>();
  });
}

}  // namespace kernrt::attention
