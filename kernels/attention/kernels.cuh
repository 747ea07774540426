// The launches that make up one run, and the table of what the mainloops are compiled for.
#pragma once

#include "kernels/attention/variant.h"

namespace kernrt::attention {

enum class Flavour {
  kPlain,    // windows, sinks, padded heads and scales from the host
  kGeneral,  // every option. The long kernels widen FP8 in shared memory
  kFp8,      // K and V stay FP8 in shared memory
};

template <Flavour kFlavour>
void launch_short(const KernelParams& params, const Stream& stream);
template <Flavour kFlavour>
void launch_long(const KernelParams& params, const Stream& stream);
template <Flavour kFlavour>
void launch_long_sm90(const KernelParams& params, const Stream& stream);
void launch_long_fp8_sm90(const KernelParams& params, const Stream& stream);
// Must follow a mainloop directly.
void launch_merge(const KernelParams& params, const Stream& stream);
// Fills scratch.queries for the requests of at most `most_rows`.
void launch_query_staging(const KernelParams& params, int32_t most_rows, const Stream& stream);

template <int kDim>
struct Tile;

template <class T, Flavour kFlavour, int kDim_, int kDimV_ = tile_dim_v(kDim_)>
struct Head {
  using Element = T;
  static constexpr int kDim = kDim_, kDimV = kDimV_;
  static constexpr bool kGeneral = kFlavour != Flavour::kPlain, kFp8 = kFlavour == Flavour::kFp8;
  using KeyTile = Tile<kFp8 ? kDim / 2 : kDim>;
  using ValueTile = Tile<kFp8 ? kDimV / 2 : kDimV>;
};

// Calls `body.template operator()<Head>()`. Head size 512 exists for the kernels that give `kPassColumns`.
template <Flavour kFlavour, int kPassColumns = 0, class Body>
void dispatch_head(const Shape& shape, Body&& body) {
  dispatch_output(shape.dtype, [&]<class T>() {
    auto offer = [&]<int kDim, int kDimV = tile_dim_v(kDim)>() {
      if constexpr (kDimV > 0 && (!Variant::kIsUsers || kDim == Variant::kShape.tile_dim())) {
        if (kDim == shape.tile_dim()) body.template operator()<Head<T, kFlavour, kDim, kDimV>>();
      }
    };
    offer.template operator()<64>();
    offer.template operator()<128>();
    offer.template operator()<192>();
    offer.template operator()<256>();
    offer.template operator()<kMaxHeadDim, kFlavour == Flavour::kGeneral ? kPassColumns : 0>();
  });
}

}  // namespace kernrt::attention
