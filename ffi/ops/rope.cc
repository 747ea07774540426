#include <limits>

#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/rope/params.h"

namespace kernrt::ffi {
namespace {

struct Rope {
  static constexpr const char* kName = "rope";
  static constexpr double kDefaultTheta = 1e4;
  static constexpr int64_t kDefaultRotaryDim = -1;
  Tensor q, k, positions, cos_sin;
  double theta = kDefaultTheta;
  int64_t rotary_dim = kDefaultRotaryDim;
  bool interleave = false;

  void declare(Declaration& op) const {
    op.doc("Rotates pair i of each head's channels by the angle position * theta^(-2 i / rotary_dim).");
    op.updated("q", q, "[..., heads, dim], float16, bfloat16 or float32").rowwise();
    op.updated("k", k, "[..., kv_heads, dim], of q's dtype").optional().rowwise();
    op.input("positions", positions, "[...], int32 or int64; -1 leaves a token as it is").rowwise();
    op.input("cos_sin", cos_sin,
             "[positions, rotary_dim] of any float dtype, cosines then sines, in place of theta")
        .optional();
    op.option("theta", theta, "the base of the frequencies");
    op.option("rotary_dim", rotary_dim,
              "how many leading channels rotate; -1 is the width of cos_sin, or else dim");
    op.option("interleave", interleave, "pair channels 2 i and 2 i + 1, and not i and i + rotary_dim / 2");
  }

  void run(Call& call) const {
    const DType dtype = q.float_type();
    expect_heads(q);
    if (k) {
      k.expect_type_of(q);
      expect_heads(k);
      expect_leading_axes_of(k, 2, q, 2);
      require(k.size(-1) == q.size(-1), "k has shape ", k.shape(), ", expected the head size of q, ",
              q.size(-1));
    }
    expect_leading_axes_of(positions, 0, q, 2);
    require(theta > 0 && std::isfinite(theta), "theta is ", theta, ", expected a finite number above 0");
    const rope::Table table = checked_table();
    const int32_t pairs = checked_pairs();
    const bool aligned = pairs * size_of(dtype) % kPackBytes == 0 && q.rows_aligned_to(kPackBytes) &&
                         (!k || k.rows_aligned_to(kPackBytes));
    const rope::Params params{
        .shape = {count_rows(q, 2), static_cast<int32_t>(q.size(-2)),
                  k ? static_cast<int32_t>(k.size(-2)) : 0, pairs, dtype, aligned},
        .interleave = interleave,
        .log2_ratio = -std::log2(theta) / pairs,
        .last_position = cos_sin ? cos_sin.size(0) - 1 : std::numeric_limits<int64_t>::max(),
        .table = table,
        .positions = index_rows_of(positions),
        .q = heads_of(q),
        .k = heads_of(k),
    };
    if (call.checks_values()) check_positions(call, params);
    call.launch(params);
  }

 private:
  rope::Table checked_table() const {
    if (!cos_sin) return {};
    require(theta == kDefaultTheta, "theta is ", theta, " and cos_sin is given, expected only one of them");
    cos_sin.expect_shape({kAnySize, rotary_dim == kDefaultRotaryDim ? kAnySize : rotary_dim},
                         "[positions, rotary_dim]");
    cos_sin.expect_dense_rows();
    return {cos_sin.data(), cos_sin.stride(0), cos_sin.float_type()};
  }

  int32_t checked_pairs() const {
    const bool is_given = rotary_dim != kDefaultRotaryDim;
    const int64_t channels = is_given ? rotary_dim : (cos_sin ? cos_sin : q).size(-1);
    const int64_t limit = lesser<int64_t>(q.size(-1), 2 * rope::kMaxPairs);
    const char* source = is_given ? "" : cos_sin ? ", the width of cos_sin," : ", the head size of q,";
    require(channels >= 2 && channels <= limit && channels % 2 == 0, "rotary_dim", source, " is ", channels,
            ", expected an even number from 2 to ", limit);
    return static_cast<int32_t>(channels / 2);
  }

  void check_positions(Call& call, const rope::Params& params) const {
    const IntegerRows on_host{rows_on_host(call, positions, params.positions.rows), params.positions.type};
    for (int32_t token = 0; token < params.shape.tokens; ++token) {
      const int64_t position = on_host[token];
      if (position == rope::kPadding || params.can_rotate(position)) continue;
      require(position >= 0, "positions holds ", position, " for token ", token,
              ", expected 0 or more, or -1 for padding");
      fail(ErrorKind::kValue, "positions holds ", position, " for token ", token, ", expected less than the ",
           cos_sin.size(0), " rows of cos_sin");
    }
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(rope, kernrt::ffi::Rope);
