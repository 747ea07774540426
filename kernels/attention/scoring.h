// The options between q.k and the softmax, and after it, as the CPU and the GPU both compute them.
#pragma once

#include <cmath>
#include <numbers>

#include "kernels/common/dtype.h"
#include "kernels/common/head_scale.h"

namespace kernrt::attention {

inline constexpr float kLog2E = std::numbers::log2e_v<float>, kLn2 = std::numbers::ln2_v<float>;
// The softmax multiplies hidden scores too, and zero times infinity is NaN.
inline constexpr float kLeastScale = 1e-37f;

// Over each request's last `width` keys.
struct Mask {
  const uint8_t* data;
  int64_t row_stride;
  int32_t width;
  bool packed;

  KERNRT_HD explicit operator bool() const { return data != nullptr; }

  KERNRT_HD bool hides(int32_t token, int32_t column) const {
    if (column < 0) return false;
    const uint32_t byte = data[token * row_stride + (packed ? column >> 3 : column)];
    return (packed ? byte >> (column & 7) & 1 : byte) == 0;
  }

  // Bit i is hides(token, column + i), for i below `count`, at most 32. It reads nothing for other columns.
  KERNRT_HD uint32_t hidden_bits(int32_t token, int32_t column, int32_t count) const {
    const uint8_t* row = data + token * row_stride;
    uint32_t hidden = 0;
    if (count == 0) return hidden;
    if (packed) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
      for (int at = column < 0 ? -column : -(column % 8); at < count; at += 8) {
        const uint32_t bits = row[(column + at) >> 3] ^ 0xff;
        hidden |= at < 0 ? bits >> -at : bits << at;
      }
      return hidden;
    }
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int first = greater(0, -column); first < count; first += 4) {
      const uint8_t* flags = row + (column + first);
      for (int i = 0; i < 4; ++i) hidden |= (first + i < count && flags[i] == 0 ? 1u << i : 0) << first;
    }
    return hidden;
  }
};

// Angles are fractions of a turn in fixed point, where whole turns drop out exactly at any position.
struct Rope {
  double first_frequency, ratio;  // in turns a position, and from each pair of channels to the next

  KERNRT_HD uint64_t frequency(int32_t pair) const {
    double turns = first_frequency;
    for (double power = ratio; pair > 0; pair /= 2, power *= power) turns *= pair % 2 ? power : 1.;
    return static_cast<uint64_t>((turns - floor(turns)) * 0x1p64);
  }

  // From -2^31 to 2^31 for half a turn back or on.
  KERNRT_HD static int32_t phase(int32_t position, uint64_t frequency) {
    return static_cast<int32_t>(static_cast<uint64_t>(position) * frequency >> 32);
  }
};

struct Scoring {
  float sm_scale, soft_cap;
  HeadScale q_scale, k_scale, v_scale;
  bool alibi;
  int32_t slope_heads;  // the greatest power of two that the query heads reach
  float slope_step;     // -4 / slope_heads
  const float* slopes;  // null for the standard ones
  int64_t slope_stride;
  const void* sinks;
  int64_t sink_stride;
  DType sink_dtype;

  KERNRT_HD float factor(int32_t head, int32_t kv_head) const {
    return sm_scale * q_scale[head] * k_scale[kv_head];
  }

  KERNRT_HD float slope(int32_t head) const {
    if (slopes != nullptr) return slopes[head * slope_stride];
    const int32_t rank = head < slope_heads ? 2 * (head + 1) : 2 * (head - slope_heads) + 1;
    return exp2f(slope_step * rank);
  }
};

// What a row's sums are multiplied by, and its log-sum-exp in base 2.
struct RowEnd {
  float factor, lse_log2;

  KERNRT_HD void add_sink(float sink) {
    const float sink_log2 = sink * kLog2E;
    if (sink_log2 == -INFINITY) return;
    const bool sink_leads = sink_log2 > lse_log2;
    const float ratio = exp2f(-fabsf(sink_log2 - lse_log2));
#ifdef __CUDA_ARCH__
    const float share = __fdividef(1.f, 1.f + ratio), gain = __log2f(1.f + ratio);
#else
    const float share = 1.f / (1.f + ratio), gain = log2f(1.f + ratio);
#endif
    factor *= sink_leads ? ratio * share : share;
    lse_log2 = (sink_leads ? sink_log2 : lse_log2) + gain;
  }
};

}  // namespace kernrt::attention
