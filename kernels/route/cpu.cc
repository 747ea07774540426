#include <algorithm>
#include <cmath>
#include <functional>

#include "kernels/common/cpu_rows.h"
#include "kernels/moe/layer.h"
#include "kernels/route/ranking.h"

namespace kernrt::route {
namespace {

using moe::kMaxExperts;

void widen(const void* source, DType dtype, int32_t experts, float* target) {
  dispatch_float(dtype, [&]<class T>() {
    simd::for_each_vector(experts, [&](int64_t start, int count) {
      simd::store(target + start, simd::load(static_cast<const T*>(source) + start, count));
    });
  });
}

void sigmoid(const float* logits, int32_t experts, float* scores) {
  simd::for_each_vector(experts, [&](int64_t start, int) {
    simd::store(scores + start, 1.f / (1.f + simd::exp(-simd::load(logits + start))));
  });
}

void softmax(const float* logits, int32_t experts, float* scores) {
  simd::Floats maxima = simd::splat(-INFINITY), sums{};
  simd::for_each_vector(experts, [&](int64_t start, int count) {
    maxima = simd::max(maxima, simd::load(logits + start, count, -INFINITY));
  });
  const float maximum = simd::horizontal_max(maxima);
  simd::for_each_vector(experts, [&](int64_t start, int count) {
    const simd::Floats powers = simd::exp(simd::load(logits + start, count, -INFINITY) - maximum);
    simd::store(scores + start, powers);
    sums += powers;
  });
  const float sum = simd::horizontal_sum(sums);
  simd::for_each_vector(
      experts, [&](int64_t start, int) { simd::store(scores + start, simd::load(scores + start) / sum); });
}

void drop_lesser_groups(const Groups& groups, const float* scores, const float* bias, Key* keys) {
  const int32_t size = groups.size.value();
  Key group_keys[kMaxExperts / 2];
  for (int32_t group = 0; group < groups.count; ++group) {
    TwoBest best;
    for (int32_t expert = group * size; expert < (group + 1) * size; ++expert)
      best.add(key_of(scores[expert] + bias[expert]));
    group_keys[group] = best.group_key();
  }
  for (int32_t group = 0; group < groups.count; ++group) {
    if (!is_kept(groups, group_keys, group)) std::fill_n(keys + group * size, size, kNoCandidate);
  }
}

void choose_best(const Key* keys, int32_t experts, int32_t top_k, int32_t* ids) {
  uint64_t ranks[kMaxExperts];
  for (int32_t expert = 0; expert < experts; ++expert)
    ranks[expert] = uint64_t{keys[expert]} << 32 | ~static_cast<uint32_t>(expert);
  std::partial_sort(ranks, ranks + top_k, ranks + experts, std::greater());
  for (int32_t choice = 0; choice < top_k; ++choice) ids[choice] = static_cast<int32_t>(~ranks[choice]);
}

}  // namespace

void run_cpu(const Params& params) {
  constexpr int kWorkForAnExpert = 8;  // in elements copied
  const int32_t experts = params.experts;
  float bias[kMaxExperts] = {};
  if (params.bias) widen(params.bias, params.bias_dtype, experts, bias);
  for_each_row(params.tokens, kWorkForAnExpert * experts, [&](int32_t token) {
    float logits[kMaxExperts], scores[kMaxExperts];
    widen(params.logits.at<void>(token), params.dtype, experts, logits);
    params.scoring == Scoring::kSoftmax ? softmax(logits, experts, scores) : sigmoid(logits, experts, scores);

    Key keys[kMaxExperts];
    for (int32_t expert = 0; expert < experts; ++expert)
      keys[expert] = expert_key(params, logits[expert], scores[expert] + bias[expert]);
    if (params.groups.narrow_the_choice()) drop_lesser_groups(params.groups, scores, bias, keys);
    int32_t* ids = params.ids.at<int32_t>(token);
    choose_best(keys, experts, params.top_k, ids);

    float sum = 0.f;
    for (int32_t choice = 0; choice < params.top_k; ++choice) sum += scores[ids[choice]];
    float* weights = params.weights.at<float>(token);
    for (int32_t choice = 0; choice < params.top_k; ++choice)
      weights[choice] = weight_of(params, scores[ids[choice]], sum);
  });
}

}  // namespace kernrt::route
