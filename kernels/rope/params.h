// Rotary position embedding of q and k, in place.
#pragma once

#include <cmath>

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/rows.h"

namespace kernrt::rope {

inline constexpr int64_t kPadding = -1;
// One CTA finds all the angles of a token, with a thread for each.
inline constexpr int kMaxPairs = 1024;

struct Shape {
  int32_t tokens, q_heads, k_heads;
  int32_t pairs;  // half the channels that rotate
  DType dtype;
  bool aligned;  // each half of those channels is whole, aligned packs
};

// [positions, 2 * pairs]: cosines, then sines.
struct Table {
  const void* data;  // null if the angles come from theta
  int64_t stride;
  DType dtype;
};

// In turns a position. fp32 would be off by hundredths of a radian at position 1,000,000.
struct Frequencies {
  double first;       // that of pair 0, slowed by the scale
  double log2_ratio;  // of one pair's frequency to that of the pair before it
  // Llama 3.1 undoes a share of the slowing, which is linear in the slowed frequency and lies in [0, 1].
  double full_gain;  // the scale less 1, or 0 where every pair is slowed alike
  double share_slope, share_offset;

  KERNRT_HD double operator[](int pair) const {
    const double slowed = exp2(pair * log2_ratio) * first;
    if (full_gain == 0) return slowed;
    return slowed * fma(clamped(fma(slowed, share_slope, share_offset), 0.0, 1.0), full_gain, 1.0);
  }
};

// How each token's pairs turn.
struct Angles {
  int32_t pairs;
  bool interleave;
  Frequencies frequencies;
  int64_t last_position;
  Table table;
  IntegerRows positions;

  KERNRT_HD bool can_rotate(int64_t position) const { return position >= 0 && position <= last_position; }
};

struct Params {
  Shape shape;
  Angles angles;
  Heads q, k;

  template <class T>
  KERNRT_HD T* head_at(int32_t token, int32_t head) const {
    return head < shape.q_heads ? q.at<T>(token, head) : k.at<T>(token, head - shape.q_heads);
  }
};

// The angle in turns, from -1/2 to 1/2, where fp32 is enough.
KERNRT_HD float reduced_angle(int64_t position, double frequency) {
  const double turns = static_cast<double>(position) * frequency;
  return static_cast<float>(turns - rint(turns));
}

void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::rope
