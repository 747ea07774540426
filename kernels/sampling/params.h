// Draws a token from each row of logits by the Gumbel-max rule: the token with the greatest
// logit + temperature * noise, and the lowest among equals.
//
// A token's noise is a pure function of its id and its row's seed and offset. So no division of the work can
// change the result, and nothing is summed.
#pragma once

#include <cmath>

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/philox.h"
#include "kernels/common/rows.h"

namespace kernrt::sampling {

inline constexpr int32_t kNoToken = -1;
inline constexpr int64_t kMaxVocabulary = 1 << 30;
// Keeps the score of every finite logit finite.
inline constexpr float kMaxTemperature = 1e30f;

struct Shape {
  int32_t rows, vocabulary;
  DType dtype;
  bool aligned;  // every row starts on a pack
};

struct Candidate {
  float score = -INFINITY;
  int32_t token = kNoToken;

  // Offer tokens in rising order. Neither NaN nor -inf ever wins.
  KERNRT_HD void consider(float other_score, int32_t other_token) {
    if (other_score > score) *this = {other_score, other_token};
  }
};

// The random bits of one row.
struct RandomBits {
  uint64_t seed, offset;
  uint32_t stream;

  // A word for each of the tokens from 4 * quad to 4 * quad + 3.
  KERNRT_HD PhiloxWords of_quad(uint32_t quad) const {
    return philox(seed, {quad, stream, static_cast<uint32_t>(offset), static_cast<uint32_t>(offset >> 32)});
  }
};

// A uniform v strictly between 0 and 1, whose noise is -log(-log(1 - v)). Winners have small v, which is
// where floats are dense.
KERNRT_HD float to_uniform(uint32_t bits) { return static_cast<float>(bits) * 0x1.fffffep-33f + 0x1p-33f; }

KERNRT_HD bool is_temperature(float value) { return value >= 0.f && value <= kMaxTemperature; }

struct Params {
  Shape shape;
  // Each scalar holds where its array is empty.
  int64_t seed, offset;
  float temperature;
  DType temperatures_dtype;
  bool rows_share_seed;
  Candidate* partials;  // the GPU's scratch
  Rows logits, out, temperatures;
  IntegerRows seeds, offsets;

  KERNRT_HD RandomBits random_bits(int32_t row) const {
    return {static_cast<uint64_t>(seeds.rows ? seeds[row] : seed),
            static_cast<uint64_t>(offsets.rows ? offsets[row] : offset),
            static_cast<uint32_t>(rows_share_seed ? row : 0)};
  }
};

void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::sampling
