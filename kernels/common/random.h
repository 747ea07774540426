// The random bits of the ops that draw: a pure function of a row's seed and offset.
#pragma once

#include "kernels/common/philox.h"
#include "kernels/common/rows.h"

namespace kernrt {

// Drafts are often drawn with the seed and offset that then verify them, so `sample` keeps to the quads
// below this one and speculation to the rest.
inline constexpr uint32_t kFirstSpeculationQuad = 1u << 31;

// The random bits of one row, as numbered quads of words.
struct RandomBits {
  uint64_t seed, offset;
  uint32_t stream;

  KERNRT_HD PhiloxWords of_quad(uint32_t quad) const {
    return philox(seed, {quad, stream, static_cast<uint32_t>(offset), static_cast<uint32_t>(offset >> 32)});
  }
};

// Strictly between 0 and 1. Small values keep all their bits.
KERNRT_HD float to_uniform(uint32_t bits) { return static_cast<float>(bits) * 0x1.fffffep-33f + 0x1p-33f; }

// Every row's seed and offset. Each scalar holds where its array is empty.
struct Seeds {
  int64_t seed, offset;
  bool rows_share_seed;
  IntegerRows seeds, offsets;

  KERNRT_HD RandomBits of_row(int32_t row) const {
    return {static_cast<uint64_t>(seeds.rows ? seeds[row] : seed),
            static_cast<uint64_t>(offsets.rows ? offsets[row] : offset),
            static_cast<uint32_t>(rows_share_seed ? row : 0)};
  }
};

}  // namespace kernrt
