// Where a user's variant joins the kernels. The library is compiled with none.
//
// A variant's library compiles the same sources with KERNRT_VARIANT defined. It links the
// library's own checks, so nothing in params.h may depend on this file.
#pragma once

#include "kernels/attention/params.h"
#include "kernels/attention/variant_base.h"

#ifdef KERNRT_VARIANT
#include "generated_variant.h"
#else
namespace kernrt::attention {
using Variant = NoVariant;
}
#endif

namespace kernrt::attention {

struct VariantParams : RunParams {
  Variant::Extras extras;
  int32_t first_channel = 0;  // of the output, in a pass over some of its columns
};

// What every RunParams that reaches a kernel is.
using KernelParams = std::conditional_t<Variant::kIsUsers, VariantParams, RunParams>;

void run_cpu(const KernelParams& params);
void run_cuda(const KernelParams& params, const Stream& stream);

// Options of the general mainloops. A variant's leave out those that its shape lacks, to compile sooner.
inline constexpr bool kMayRotate = !Variant::kIsUsers || Variant::kShape.rotates,
                      kMayBend = !Variant::kIsUsers || Variant::kShape.bends_scores,
                      kMayBeInvariant = !Variant::kIsUsers || Variant::kShape.invariant,
                      kMayWiden = !Variant::kIsUsers || is_fp8(Variant::kShape.kv_dtype);

// With nothing between the two, the scale joins the variant's own arithmetic instead of taking a pass.
inline constexpr bool kVariantScales = Variant::kHasScore && !kMayBend;

// The score of a key that a query does not see.
inline constexpr float kHidden = Variant::kHasSoftmax ? -INFINITY : 0.f;

// Calls `body.template operator()<T>()` with the output's type. A variant is compiled for only one.
template <bool kOnGpu = true, class Body>
void dispatch_output(DType dtype, Body&& body) {
  if constexpr (Variant::kIsUsers) {
    body.template operator()<Variant::Element>();
  } else if constexpr (kOnGpu) {
    dispatch_16bit(dtype, body);
  } else {
    dispatch_float(dtype, body);
  }
}

KERNRT_HD const VariantParams& variant_params(const RunParams& params) {
  return static_cast<const VariantParams&>(params);
}

// `token` counts from the request's first. Rows beyond it count as its last.
KERNRT_HD Query query_at(const Request& request, int32_t token, const TokenView& view) {
  return {request.index, request.q_begin + lesser(token, request.q_len - 1), view.position, view.kv_len};
}

// RunParams::view_of, within the variant's limits. A sparse plan has none, as its keys are renumbered.
template <bool kMayHaveViews = true>
KERNRT_HD TokenView limited_view(const RunParams& params, const Request& request, int32_t token) {
  TokenView view = params.view_of < kMayHaveViews && !Variant::kLimitsKeys > (request, token);
  if constexpr (Variant::kLimitsKeys) {
    const Variant::Extras& extras = variant_params(params).extras;
    const Query query = query_at(request, token, view);
    view.keys = {
        static_cast<int32_t>(clamped<int64_t>(Variant::first_key(extras, query), view.keys.begin, kMaxKvLen)),
        static_cast<int32_t>(clamped<int64_t>(Variant::end_key(extras, query), 0, view.keys.end))};
  }
  return view;
}

// For Variant::kChangesScores.
KERNRT_HD float varied_score(const RunParams& params, float score, Query query, Heads heads, int32_t key,
                             float factor = 1.f) {
  const Variant::Extras& extras = variant_params(params).extras;
  // Both are computed, or the GPU would branch at every score.
  const float varied = Variant::score(extras, Variant::Score{score} * factor, query, heads, key);
  return Variant::mask(extras, query, heads, key) ? varied : kHidden;
}

KERNRT_HD float varied_output(const RunParams& params, float value, RunParams::QueryPlace place,
                              int32_t column) {
  if constexpr (Variant::kChangesOutput) {
    const VariantParams& own = variant_params(params);
    return Variant::output(own.extras, value, place.token, {place.head, params.group.quotient(place.head)},
                           own.first_channel + column);
  } else {
    return value;
  }
}

}  // namespace kernrt::attention
