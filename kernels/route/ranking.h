// How experts and groups rank, and what a chosen expert weighs, on both devices.
#pragma once

#include "kernels/route/params.h"
#include "kernels/sampling/distribution.h"

namespace kernrt::route {

// An integer in the order of the values, with every NaN above infinity: a NaN is chosen, and so shows.
using Key = uint32_t;

// Below the key of any value.
inline constexpr Key kNoCandidate = 0;

KERNRT_HD Key key_of(float value) { return value == value ? sampling::key_of(value) : ~Key{0}; }

// Without a bias the logits rank as the scores do, but have none of the ties that rounding makes.
KERNRT_HD Key expert_key(const Params& params, float logit, float biased_score) {
  return key_of(params.bias ? biased_score : logit);
}

// Of a group's biased scores.
struct TwoBest {
  Key first = kNoCandidate, second = kNoCandidate;

  KERNRT_HD void add(Key key) {
    second = greater(second, lesser(first, key));
    first = greater(first, key);
  }

  KERNRT_HD Key group_key() const {
    return key_of(sampling::value_with(first) + sampling::value_with(second));
  }
};

KERNRT_HD bool is_kept(const Groups& groups, const Key* group_keys, int32_t group) {
  const Key own = group_keys[group];
  int32_t ahead = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
  for (int32_t other = 0; other < groups.count; ++other) {
    const bool wins_a_tie = other < group;
    ahead += group_keys[other] > own - wins_a_tie;
  }
  return ahead < groups.kept;
}

// DeepSeek's small term leaves zeros, and not NaN, if all the chosen scores underflow.
KERNRT_HD float weight_of(const Params& params, float score, float sum_of_chosen) {
  return (params.renormalize ? score / (sum_of_chosen + 1e-20f) : score) * params.scale;
}

}  // namespace kernrt::route
