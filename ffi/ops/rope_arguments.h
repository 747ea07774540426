// The arguments that say how each token's pairs turn.
#pragma once

#include "ffi/runtime/call.h"
#include "kernels/rope/params.h"

namespace kernrt::ffi {

struct RopeArguments {
  static constexpr int64_t kNotGiven = -1;
  static constexpr double kDefaultTheta = 1e4, kDefaultLowFactor = 1, kDefaultHighFactor = 4;
  Tensor positions, cos_sin;
  double theta = kDefaultTheta;
  int64_t rotary_dim = kNotGiven;
  bool interleave = false;
  double rope_scale = 1;
  int64_t original_context = kNotGiven;
  double low_freq_factor = kDefaultLowFactor, high_freq_factor = kDefaultHighFactor;

  void declare(Declaration& op) const;
  // `q` has passed expect_heads().
  rope::Angles checked(Call& call, const Tensor& q) const;

 private:
  rope::Table checked_table() const;
  int32_t checked_pairs(const Tensor& q) const;
  rope::Frequencies checked_frequencies(int32_t pairs) const;
  void check_positions(Call& call, const rope::Angles& angles, int32_t tokens) const;
};

// That `k` has the dtype, the leading axes and the head size of `q`.
void expect_keys_of(const Tensor& k, const Tensor& q);

}  // namespace kernrt::ffi
