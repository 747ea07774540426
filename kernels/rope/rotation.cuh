// The GPU's arithmetic for one pair.
#pragma once

#include "kernels/common/convert.cuh"
#include "kernels/rope/params.h"

namespace kernrt::rope {

// (cosine, sine), and NaN for a bad position.
__device__ __forceinline__ float2 find_rotation(const Angles& angles, int64_t position, int pair,
                                                double frequency) {
  if (!angles.can_rotate(position)) return {NAN, NAN};
  const Table& table = angles.table;
  if (table.data != nullptr) {
    const int64_t index = position * table.stride + pair;
    return {load_float(table.data, index, table.dtype),
            load_float(table.data, index + angles.pairs, table.dtype)};
  }
  float2 rotation;
  sincospif(2.f * reduced_angle(position, frequency), &rotation.y, &rotation.x);
  return rotation;
}

// The fused operation is spelled out, so that every instantiation rounds alike.
__device__ __forceinline__ float rotated(float value, float partner, float cosine, float sine,
                                         bool is_second) {
  return fmaf(value, cosine, partner * (is_second ? sine : -sine));
}

}  // namespace kernrt::rope
