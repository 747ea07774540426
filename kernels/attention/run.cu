#include "kernels/attention/kernels.cuh"

namespace kernrt::attention {
namespace {

bool is_plain(const RunParams& params) {
  const Shape& shape = params.shape;
  return !params.adjusts_scores && !params.mask && params.views == nullptr && !shape.rotates &&
         !shape.invariant && !is_fp8(shape.kv_dtype) && shape.head_dim != kMaxHeadDim;
}

void launch_16bit_long(const RunParams& params, const Stream& stream) {
  if (params.config.hopper) {
    (is_plain(params) ? launch_long_sm90<Variant::kPlain> : launch_long_sm90<Variant::kGeneral>)(params,
                                                                                                 stream);
  } else {
    (is_plain(params) ? launch_long<Variant::kPlain> : launch_long<Variant::kGeneral>)(params, stream);
  }
}

// All that follows the long kernel.
void launch_rest(const RunParams& params, const Stream& stream) {
  if (launches_short(params.shape, params.config)) {
    if (is_fp8(params.shape.kv_dtype)) {
      launch_short<Variant::kFp8>(params, stream);
    } else {
      (is_plain(params) ? launch_short<Variant::kPlain> : launch_short<Variant::kGeneral>)(params, stream);
    }
  }
  if (launches_merge(params.shape, params.config)) launch_merge(params, stream);
}

void launch_16bit(const RunParams& params, const Stream& stream) {
  if (launches_long(params.shape, params.config)) launch_16bit_long(params, stream);
  launch_rest(params, stream);
}

void launch_in_passes(const RunParams& params, const Stream& stream) {
  const int32_t columns = pass_columns(params.config.hopper), element = size_of(params.shape.kv_dtype);
  RunParams pass = params;
  for (int32_t first = 0; first < params.shape.head_dim_v; first += columns) {
    pass.shape.head_dim_v = lesser(columns, params.shape.head_dim_v - first);
    pass.v.data = params.v.data + first * element;
    pass.v.row_bytes = pass.shape.head_dim_v * element;
    pass.out.data = static_cast<uint16_t*>(params.out.data) + first;
    launch_16bit(pass, stream);
  }
}

}  // namespace

void run_cuda(const RunParams& params, const Stream& stream) {
  const Shape& shape = params.shape;
  if (params.tokens == 0) return;
  if (!shape.stages_queries()) return launch_16bit(params, stream);

  RunParams staged = params;
  staged.q = {params.scratch.queries, shape.qo_heads * shape.head_dim, shape.head_dim};
  if (params.config.fp8_products && !params.mask && launches_long(shape, params.config)) {
    if (launches_short(shape, params.config)) launch_query_staging(params, params.config.short_rows, stream);
    launch_long_fp8_sm90(params, stream);
    return launch_rest(staged, stream);
  }
  launch_query_staging(params, kMaxRows, stream);
  (shape.head_dim == kMaxHeadDim ? launch_in_passes : launch_16bit)(staged, stream);
}

}  // namespace kernrt::attention
