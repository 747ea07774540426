#include "ffi/ops/rope_arguments.h"

#include <limits>
#include <numbers>

#include "ffi/ops/row_layout.h"

namespace kernrt::ffi {

void RopeArguments::declare(Declaration& op) const {
  op.input("positions", positions, "[...], int32 or int64; a token at -1 is not rotated").rowwise();
  op.input("cos_sin", cos_sin,
           "[positions, rotary_dim] of any float dtype, cosines then sines, in place of theta")
      .optional();
  op.option("theta", theta, "the base of the frequencies");
  op.option("rotary_dim", rotary_dim,
            "how many leading channels rotate; -1 is the width of cos_sin, or else dim");
  op.option("interleave", interleave, "pair channels 2 i and 2 i + 1, and not i and i + rotary_dim / 2");
  op.option("rope_scale", rope_scale, "divides the frequencies");
  op.option(
      "original_context", original_context,
      "for Llama 3.1's frequencies, the length that a pair's turns are counted over; -1 scales all alike");
  op.option("low_freq_factor", low_freq_factor, "a pair with fewer turns than this is scaled in full");
  op.option("high_freq_factor", high_freq_factor, "a pair with more turns than this is not scaled");
}

rope::Angles RopeArguments::checked(Call& call, const Tensor& q) const {
  const int32_t tokens = count_rows(q, 2);
  expect_leading_axes_of(positions, 0, q, 2);
  const rope::Table table = checked_table();
  const int32_t pairs = checked_pairs(q);
  const rope::Angles angles{
      .pairs = pairs,
      .interleave = interleave,
      .frequencies = checked_frequencies(pairs),
      .last_position = cos_sin ? cos_sin.size(0) - 1 : std::numeric_limits<int64_t>::max(),
      .table = table,
      .positions = index_rows_of(positions),
  };
  if (call.checks_values()) check_positions(call, angles, tokens);
  return angles;
}

rope::Table RopeArguments::checked_table() const {
  if (!cos_sin) return {};
  constexpr const char* kConflict = " and cos_sin is given, expected only one of them";
  require(theta == kDefaultTheta, "theta is ", theta, kConflict);
  require(rope_scale == 1, "rope_scale is ", rope_scale, kConflict);
  require(original_context == kNotGiven, "original_context is ", original_context, kConflict);
  cos_sin.expect_shape({kAnySize, rotary_dim == kNotGiven ? kAnySize : rotary_dim},
                       "[positions, rotary_dim]");
  cos_sin.expect_dense_rows();
  return {cos_sin.data(), cos_sin.stride(0), cos_sin.float_type()};
}

int32_t RopeArguments::checked_pairs(const Tensor& q) const {
  const bool is_given = rotary_dim != kNotGiven;
  const int64_t channels = is_given ? rotary_dim : (cos_sin ? cos_sin : q).size(-1);
  const int64_t limit = lesser<int64_t>(q.size(-1), 2 * rope::kMaxPairs);
  const char* source = is_given ? "" : cos_sin ? ", the width of cos_sin," : ", the head size of q,";
  require(channels >= 2 && channels <= limit && channels % 2 == 0, "rotary_dim", source, " is ", channels,
          ", expected an even number from 2 to ", limit);
  return static_cast<int32_t>(channels / 2);
}

rope::Frequencies RopeArguments::checked_frequencies(int32_t pairs) const {
  require(theta > 0 && std::isfinite(theta), "theta is ", theta, ", expected a finite number above 0");
  require(rope_scale > 0 && std::isfinite(rope_scale), "rope_scale is ", rope_scale,
          ", expected a finite number above 0");
  rope::Frequencies frequencies{.first = std::numbers::inv_pi / 2 / rope_scale,
                                .log2_ratio = -std::log2(theta) / pairs};
  if (original_context == kNotGiven) {
    require(low_freq_factor == kDefaultLowFactor && high_freq_factor == kDefaultHighFactor,
            "low_freq_factor is ", low_freq_factor, " and high_freq_factor is ", high_freq_factor,
            ", expected original_context with them");
    return frequencies;
  }
  require(original_context > 0, "original_context is ", original_context, ", expected 1 or more");
  require(low_freq_factor >= 0 && low_freq_factor < high_freq_factor && std::isfinite(high_freq_factor),
          "low_freq_factor is ", low_freq_factor, " and high_freq_factor is ", high_freq_factor,
          ", expected finite numbers with 0 <= low_freq_factor < high_freq_factor");
  const double band = high_freq_factor - low_freq_factor;
  frequencies.full_gain = rope_scale - 1;
  frequencies.share_slope = static_cast<double>(original_context) * rope_scale / band;
  frequencies.share_offset = -low_freq_factor / band;
  return frequencies;
}

void RopeArguments::check_positions(Call& call, const rope::Angles& angles, int32_t tokens) const {
  const IntegerRows on_host{rows_on_host(call, positions, angles.positions.rows), angles.positions.type};
  for (int32_t token = 0; token < tokens; ++token) {
    const int64_t position = on_host[token];
    if (position == rope::kPadding || angles.can_rotate(position)) continue;
    require(position >= 0, "positions holds ", position, " for token ", token,
            ", expected 0 or more, or -1 for padding");
    fail(ErrorKind::kValue, "positions holds ", position, " for token ", token, ", expected less than the ",
         cos_sin.size(0), " rows of cos_sin");
  }
}

void expect_keys_of(const Tensor& k, const Tensor& q) {
  k.expect_type_of(q);
  expect_heads(k);
  expect_leading_axes_of(k, 2, q, 2);
  require(k.size(-1) == q.size(-1), "k has shape ", k.shape(), ", expected the head size of q, ", q.size(-1));
}

}  // namespace kernrt::ffi
