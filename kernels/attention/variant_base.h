// What a user's variant is made of. The generated `Variant` derives from NoVariant, and hides what it
// changes.
#pragma once

#include "kernels/attention/shape.h"

namespace kernrt::attention {

// A query token. `position` is among its request's keys, and `token` is its row of q.
struct Query {
  int32_t request, token, position, kv_len;
};

struct Heads {
  int32_t qo, kv;
};

struct NoVariant {
  using Score = float;
  struct Extras {};

  // A user's variant is compiled for one shape, and for some of the long kernels.
  static constexpr bool kIsUsers = false, kHasHopperKernel = true, kHasPortableKernel = true;
  static constexpr Shape kShape{};  // it bends scores only by the built-in options
  using Element = void;

  static constexpr bool kHasSoftmax = true, kHasScore = false, kChangesScores = false, kReadsKey = false,
                        kLimitsKeys = false, kChangesOutput = false;

  // Each takes the variant's Extras first.
  KERNRT_HD static float score(const auto&, float score, Query, Heads, int32_t) { return score; }
  KERNRT_HD static bool mask(const auto&, Query, Heads, int32_t) { return true; }
  KERNRT_HD static int64_t first_key(const auto&, Query) { return 0; }
  KERNRT_HD static int64_t end_key(const auto&, Query) { return kMaxKvLen; }
  KERNRT_HD static float output(const auto&, float value, int32_t, Heads, int32_t) { return value; }
};

}  // namespace kernrt::attention
