// The order and the weights of a row's tokens, as the CPU and the GPU both compute them.
//
// A value that is no candidate (NaN, or a probability that is not a positive, normal float) has weight 0.
#pragma once

#include <bit>
#include <cfloat>
#include <numbers>

#include "kernels/sampling/params.h"
#ifdef __CUDACC__
#include "kernels/common/approximate.cuh"
#endif

namespace kernrt::sampling {

KERNRT_HD float least_candidate(bool of_probs) { return of_probs ? FLT_MIN : -FLT_MAX; }

template <class T>
KERNRT_HD T minus_infinity() {
  if constexpr (std::is_same_v<T, float>) {
    return -INFINITY;
  } else {
    return T{std::is_same_v<T, Half> ? 0xfc00 : 0xff80};
  }
}

// An integer of the same order. Adding 0 makes the two zeros one.
KERNRT_HD uint32_t key_of(float value) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

KERNRT_HD float value_with(uint32_t key) { return std::bit_cast<float>(key >> 31 ? key ^ 1u << 31 : ~key); }

KERNRT_HD int bits_in(uint64_t number) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(number);
#else
  return std::bit_width(number);
#endif
}

// Ranks have no more bits than the vocabulary needs, which can save a selection a pass.
class Ranking {
 public:
  KERNRT_HD explicit Ranking(int32_t vocabulary) : id_bits_(bits_in(greater(vocabulary, 1) - 1)) {}

  KERNRT_HD Rank last_of(float value) const { return Rank{key_of(value)} << id_bits_; }
  KERNRT_HD Rank of(float value, int32_t token) const { return last_of(value) | (token ^ id_mask()); }
  KERNRT_HD float value_of(Rank rank) const { return value_with(static_cast<uint32_t>(rank >> id_bits_)); }
  KERNRT_HD int32_t token_of(Rank rank) const { return static_cast<int32_t>(~rank) & id_mask(); }

  // Whether all tokens of its value are at or above it.
  KERNRT_HD bool is_last_of_value(Rank rank) const { return (rank & id_mask()) == 0; }
  KERNRT_HD int id_bits() const { return id_bits_; }

 private:
  KERNRT_HD int32_t id_mask() const { return (1 << id_bits_) - 1; }

  int id_bits_;
};

// A temperature of 0 weighs as 1 does. The least other one leaves a rate finite.
KERNRT_HD float divisor_for(float temperature) {
  return temperature > 0.f ? fmaxf(temperature, FLT_MIN) : 1.f;
}

// From a value to its weight, which is 1 for some greatest value.
class Weigher {
 public:
  KERNRT_HD Weigher(bool of_probs, float temperature)
      : of_probs_(of_probs),
        rate_((of_probs ? 1.f : std::numbers::log2e_v<float>) / divisor_for(temperature)) {}

  // Comes before any other use.
  KERNRT_HD Weigher under(float top) const {
    Weigher weigher = *this;
    weigher.top_ = clamped(top, least_candidate(of_probs_), of_probs_ ? 0x1p126f : FLT_MAX);
    if (of_probs_) {
      // Rounded up, so that the ratio of `top` saturates to 1.
      const float inverse = 1.f / weigher.top_;
      weigher.inverse_ =
          std::bit_cast<float>(std::bit_cast<uint32_t>(inverse) + (fmaf(inverse, weigher.top_, -1.f) < 0.f));
    }
    return weigher;
  }

  KERNRT_HD float operator()(float value) const {
    return !of_probs_ ? of_logit(value) : rate_ == 1.f ? ratio(value) : of_tempered(value);
  }

  // Calls `body(weigh)` with a function that has no branch left in it.
  template <class Body>
  KERNRT_HD void with_form(Body body) const {
    if (!of_probs_) return body([this](float value) { return of_logit(value); });
    if (rate_ == 1.f) return body([this](float value) { return ratio(value); });
    body([this](float value) { return of_tempered(value); });
  }

  // Exact where the weight itself would underflow.
  KERNRT_HD float log_weight(float value) const {
    return value >= top_
               ? 0.f
               : (of_probs_ ? log2f(value) - log2f(top_) : value - top_) * rate_ * std::numbers::ln2_v<float>;
  }

  // The least value whose weight reaches `weight`.
  KERNRT_HD float value_at(float weight) const {
    if (of_probs_) return fmaxf(top_ * (rate_ == 1.f ? weight : exp2f(log2f(weight) / rate_)), FLT_MIN);
    const float drop = log2f(weight) / rate_, value = fmaxf(top_ + drop, -FLT_MAX);
    // Where floats are further apart than the drop, the nearest is not near enough.
    return value - top_ < drop ? value_with(key_of(value) + 1) : value;
  }

 private:
  // Both are clamped to 0..1, with NaN as 0.
  KERNRT_HD static float power_of_two(float exponent) {
#ifdef __CUDA_ARCH__
    return __saturatef(approximate_exp2(exponent));
#else
    return exponent >= 0.f ? 1.f : exponent < 0.f ? exp2f(exponent) : 0.f;
#endif
  }

  KERNRT_HD float ratio(float value) const {
#ifdef __CUDA_ARCH__
    float result;
    asm("mul.rn.ftz.sat.f32 %0, %1, %2;" : "=f"(result) : "f"(value), "f"(inverse_));
    return result;
#else
    return value >= FLT_MIN ? lesser(value * inverse_, 1.f) : 0.f;
#endif
  }

  KERNRT_HD float of_logit(float value) const { return power_of_two((value - top_) * rate_); }

  KERNRT_HD float of_tempered(float value) const {
#ifdef __CUDA_ARCH__
    const float logarithm = approximate_log2(ratio(value));
#else
    const float logarithm = log2f(ratio(value));
#endif
    // A low temperature would magnify a ratio that has rounded to 1.
    return power_of_two((value >= top_ ? 0.f : fminf(logarithm, -0x1p-24f)) * rate_);
  }

  bool of_probs_;
  float rate_, top_ = 0.f, inverse_ = 0.f;
};

// A weight in units of 1 / scale.
KERNRT_HD uint32_t units(float weight, float scale) {
#ifdef __CUDA_ARCH__
  return __float2uint_rn(weight * scale);
#else
  return static_cast<uint32_t>(lrintf(weight * scale));
#endif
}

// The power of two that takes a mass to between 2^30 and 2^31 units.
KERNRT_HD float scale_for(float mass) {
  return std::bit_cast<float>(((2u * 127 + 30) << 23) - (std::bit_cast<uint32_t>(mass) & 0x7f800000));
}

// One row. `total` is the sum of its summaries.
struct Distribution {
  Options options;
  Summary total;
  Weigher weigher;
  Ranking ranking;

  KERNRT_HD Distribution(const Shape& shape, const Options& options)
      : options(options), weigher(shape.of_probs, options.temperature), ranking(shape.vocabulary) {}

  KERNRT_HD void set_top(float top) {
    total.top = top;
    weigher = weigher.under(top);
  }

  KERNRT_HD bool is_empty() const { return total.top == -INFINITY; }
  // All the probability is the first token's.
  KERNRT_HD bool is_certain() const { return options.temperature == 0.f || total.top == INFINITY; }
  KERNRT_HD Rank first_rank() const { return ranking.of(total.top, 0); }
  KERNRT_HD Rank last_rank() const { return ranking.last_of(-FLT_MAX); }

  KERNRT_HD float log_probability(float value) const {
    return total.top == INFINITY ? 0.f : weigher.log_weight(value) - logf(total.mass);
  }
};

// A filter that only weighs is first tried on this many draws from the whole row.
inline constexpr int kProposals = 16;

// A proposal takes a slice by its mass, a block of that, and a token of that. Each share is from 0 up to 1.
struct Shares {
  float slice, block, token;

  KERNRT_HD Shares(const RandomBits& random, uint32_t proposal) {
    const PhiloxWords bits = random.of_quad(proposal);
    auto share = [&](int word) { return static_cast<float>(bits.words[word] >> 8) * 0x1p-24f; };
    slice = share(0), block = share(1), token = share(2);
  }
};

// For a draw among the tokens that stay.
KERNRT_HD double share_of_kept(const RandomBits& random) {
  const PhiloxWords bits = random.of_quad(kProposals);
  return static_cast<double>((uint64_t{bits.words[0]} << 32 | bits.words[1]) >> 11) * 0x1p-53;
}

}  // namespace kernrt::sampling
