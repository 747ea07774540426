// The arguments that describe MLA's cache: one array or its two parts, and their scale.
#pragma once

#include "ffi/ops/scales.h"

namespace kernrt::ffi {

struct LatentCache {
  static constexpr const char* kDoc =
      "[pages, page_size, 576], or with pe_cache the first 512 of those channels";
  static constexpr const char* kPeDoc = "[pages, page_size, 64], of cache's dtype";

  Tensor cache, pe_cache;
  ScaleArgument scale;

  void declare_scale(Declaration& op) const;
  // Shapes, dense rows, and one dtype for both parts.
  void check() const;

  // The array that holds the rotary channels, and the first of those in it.
  const Tensor& pe_holder() const { return pe_cache ? pe_cache : cache; }
  char* pe_data() const;
};

}  // namespace kernrt::ffi
