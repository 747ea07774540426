// RoPE on 16-bit pairs: channel i turns with channel i + head_dim / 2.
#pragma once

#include "kernels/attention/scoring.h"
#include "kernels/common/approximate.cuh"
#include "kernels/common/convert.cuh"

namespace kernrt::attention {

// For two neighbouring channels.
class Rotation {
 public:
  __device__ Rotation(const Rope& rope, int channel)
      : frequencies_{rope.frequency(channel), rope.frequency(channel + 1)} {}

  template <class T>
  __device__ __forceinline__ void turn(int32_t position, uint32_t& low, uint32_t& high) const {
    const float2 a = unpack_pair<T>(low), b = unpack_pair<T>(high);
    const float2 x = approximate_turn(Rope::phase(position, frequencies_[0])),
                 y = approximate_turn(Rope::phase(position, frequencies_[1]));
    low = pack_pair<T>(fmaf(a.x, x.x, -b.x * x.y), fmaf(a.y, y.x, -b.y * y.y));
    high = pack_pair<T>(fmaf(b.x, x.x, a.x * x.y), fmaf(b.y, y.x, a.y * y.y));
  }

 private:
  uint64_t frequencies_[2];
};

}  // namespace kernrt::attention
