#include "kernels/attention/kernels.cuh"
#include "kernels/common/error.h"

namespace kernrt::attention {
namespace {

// What is compiled. The library has everything, and a variant only what its shape can reach.
constexpr Shape kOwn = Variant::kShape;
constexpr bool kHasAll = !Variant::kIsUsers, kHasShortKernel = kHasAll || suits_short_kernel(kOwn);

[[maybe_unused]] bool is_plain(const KernelParams& params) {
  const Shape& shape = params.shape;
  return !params.adjusts_scores && !params.mask && params.views == nullptr && !shape.rotates &&
         !shape.invariant && !is_fp8(shape.kv_dtype) && shape.head_dim != kMaxHeadDim;
}

void launch_16bit_long(const KernelParams& params, const Stream& stream) {
  const bool hopper = params.config.hopper;
  if constexpr (kHasAll) {
    if (is_plain(params))
      return (hopper ? launch_long_sm90<Flavour::kPlain> : launch_long<Flavour::kPlain>)(params, stream);
  }
  if constexpr (Variant::kHasHopperKernel) {
    if (hopper) return launch_long_sm90<Flavour::kGeneral>(params, stream);
  }
  if constexpr (Variant::kHasPortableKernel) {
    if (!hopper) return launch_long<Flavour::kGeneral>(params, stream);
  }
  fail(ErrorKind::kRuntime, "the variant was not compiled for this GPU");
}

void launch_any_short([[maybe_unused]] const KernelParams& params, [[maybe_unused]] const Stream& stream) {
  if constexpr (kHasAll) {
    if (is_fp8(params.shape.kv_dtype)) return launch_short<Flavour::kFp8>(params, stream);
    (is_plain(params) ? launch_short<Flavour::kPlain> : launch_short<Flavour::kGeneral>)(params, stream);
  } else if constexpr (kHasShortKernel) {
    launch_short<is_fp8(kOwn.kv_dtype) ? Flavour::kFp8 : Flavour::kGeneral>(params, stream);
  }
}

// All that follows the long kernel.
void launch_rest(const KernelParams& params, const Stream& stream) {
  if (launches_short(params.shape, params.config)) launch_any_short(params, stream);
  if (launches_merge(params.shape, params.config)) launch_merge(params, stream);
}

void launch_16bit(const KernelParams& params, const Stream& stream) {
  if (launches_long(params.shape, params.config)) launch_16bit_long(params, stream);
  launch_rest(params, stream);
}

void launch_in_passes(const KernelParams& params, const Stream& stream) {
  const int32_t columns = pass_columns(params.config.hopper), element = size_of(params.shape.kv_dtype);
  KernelParams pass = params;
  for (int32_t first = 0; first < params.shape.head_dim_v; first += columns) {
    pass.shape.head_dim_v = lesser(columns, params.shape.head_dim_v - first);
    pass.v.data = params.v.data + first * element;
    pass.v.row_bytes = pass.shape.head_dim_v * element;
    pass.out.data = static_cast<uint16_t*>(params.out.data) + first;
    if constexpr (Variant::kIsUsers) static_cast<VariantParams&>(pass).first_channel = first;
    launch_16bit(pass, stream);
  }
}

}  // namespace

void run_cuda(const KernelParams& params, const Stream& stream) {
  const Shape& shape = params.shape;
  if (params.tokens == 0) return;
  if (!shape.stages_queries()) return launch_16bit(params, stream);

  KernelParams staged = params;
  staged.q = {params.scratch.queries, shape.qo_heads * shape.head_dim, shape.head_dim};
  if constexpr (kHasAll) {
    if (params.config.fp8_products && !params.mask && launches_long(shape, params.config)) {
      if (launches_short(shape, params.config))
        launch_query_staging(params, params.config.short_rows, stream);
      launch_long_fp8_sm90(params, stream);
      return launch_rest(staged, stream);
    }
  }
  launch_query_staging(params, kMaxRows, stream);
  (shape.head_dim == kMaxHeadDim ? launch_in_passes : launch_16bit)(staged, stream);
}

}  // namespace kernrt::attention
