#include "ffi/ops/attention_inputs.h"

#include <bit>
#include <numbers>

#include "ffi/ops/apart.h"
#include "ffi/ops/row_layout.h"

namespace kernrt::ffi {
namespace {

using namespace attention;

// The shape of `other`, but for rows of `dim`.
void expect_like(const Tensor& tensor, const Tensor& other, int64_t dim) {
  if (dim == other.size(-1)) return tensor.expect_shape_of(other);
  expect_leading_axes_of(tensor, 1, other, 1);
  require(tensor.size(-1) == dim, tensor.name(), " has shape ", tensor.shape(),
          ", expected a last axis of head_dim_v = ", dim);
}

// The axes of k and v. A packed array has no page axis, and a latent cache none for heads.
struct KvAxes {
  bool paged, has_heads;
  int slot, head;

  KvAxes(const AttentionSpec& spec, const RunInputs& inputs)
      : paged(inputs.page_table),
        has_heads(!spec.is_latent()),
        slot(paged + spec.head_major),
        head(paged + !spec.head_major) {}

  void check(const Tensor& tensor, const Shape& shape) const {
    const int64_t heads = shape.kv_heads, dim = shape.head_dim;
    if (paged && slot < head) {
      tensor.expect_shape({kAnySize, kAnySize, heads, dim}, "[pages, page_size, num_kv_heads, head_dim]");
    } else if (paged) {
      tensor.expect_shape({kAnySize, heads, kAnySize, dim}, "[pages, num_kv_heads, page_size, head_dim]");
    } else if (slot < head) {
      tensor.expect_shape({kAnySize, heads, dim}, "(with no page_table) [keys, num_kv_heads, head_dim]");
    } else {
      tensor.expect_shape({heads, kAnySize, dim}, "(with no page_table) [num_kv_heads, keys, head_dim]");
    }
  }

  KvArray array(const Tensor& tensor) const {
    const int bytes = tensor.element_bytes();
    return {tensor.data<const char>(), paged ? tensor.stride(0) * bytes : 0, tensor.stride(slot) * bytes,
            has_heads ? tensor.stride(head) * bytes : 0, static_cast<int32_t>(tensor.size(-1) * bytes)};
  }
};

PageTable page_table_of(const RunInputs& inputs, const KvAxes& axes) {
  const Tensor &k = inputs.k, &ids = inputs.page_table, &indptr = inputs.page_indptr;
  if (!ids) {
    require(!indptr, "page_indptr is given without page_table");
    const int32_t keys = bounded("the number of keys in k", k.size(axes.slot), 0, INT32_MAX);
    return {.form = PageTable::Form::kPacked, .extent = keys, .pages = 1, .page_size = Divisor(INT32_MAX)};
  }
  require(k.size(0) <= INT32_MAX, "the number of pages in ", k.name(), " is ", k.size(0), ", expected 0 to ",
          INT32_MAX);
  const int64_t page_size = k.size(axes.slot);
  require(page_size >= 1 && page_size <= INT32_MAX, "the page size of ", k.name(), " is ", page_size,
          ", expected 1 to ", INT32_MAX);
  PageTable table{.ids = ids.indices(),
                  .indptr = indptr.indices(),
                  .pages = static_cast<int32_t>(k.size(0)),
                  .page_size = Divisor(static_cast<int32_t>(page_size))};
  if (indptr) {
    ids.expect_ndim(1, "[entries], since page_indptr is given");
    indptr.expect_ndim(1, "[batch + 1]");
    table.form = PageTable::Form::kCsr;
    table.requests = indptr.size(0) - 1;
  } else {
    ids.expect_ndim(2, "[batch, max_pages], or [entries] with page_indptr");
    table.form = PageTable::Form::kRows;
    table.requests = ids.size(0);
    table.row_stride = ids.stride(0);
  }
  table.extent = ids.size(-1);
  return table;
}

Mask mask_of(const RunOptions& options, int64_t tokens) {
  const Tensor& mask = options.mask;
  if (!mask) {
    require(options.mask_width == -1, "mask_width is given without mask");
    return {};
  }
  const bool packed = same_type(mask.dtype(), {kDLUInt, 8, 1});
  if (!packed && !same_type(mask.dtype(), {kDLBool, 8, 1})) {
    fail(ErrorKind::kType, "mask has dtype ", TypeName{mask.dtype()},
         ", expected bool, or uint8 for packed bits");
  }
  mask.expect_shape({tokens, kAnySize}, "[tokens, width]");
  mask.expect_dense_rows();
  const int64_t per_element = packed ? 8 : 1;
  const int64_t columns = bounded("the last axis of mask", mask.size(1), 0, kMaxKvLen / per_element);
  const int64_t most = columns * per_element, least = greater<int64_t>(0, most - per_element + 1);
  const int64_t width = options.mask_width == -1 ? most : options.mask_width;
  require(width >= least && width <= most, "mask_width is ", width, ", expected ", least, " to ", most,
          " for a mask of shape ", mask.shape());
  return {width > 0 ? mask.data<const uint8_t>() : nullptr, mask.stride(0), static_cast<int32_t>(width),
          packed};
}

Scoring scoring_of(const AttentionSpec& spec, const RunOptions& options, Call& call) {
  const Shape& shape = spec.shape;
  Scoring scoring{.sm_scale = static_cast<float>(spec.sm_scale),
                  .soft_cap = static_cast<float>(spec.soft_cap),
                  .q_scale = options.q_scale.checked("q_scale", shape.qo_heads, call),
                  .k_scale = options.k_scale.checked("k_scale", shape.kv_heads, call),
                  .v_scale = options.v_scale.checked("v_scale", shape.kv_heads, call),
                  .alibi = spec.alibi,
                  .slope_heads = static_cast<int32_t>(std::bit_floor<uint32_t>(shape.qo_heads))};
  scoring.slope_step = -4.f / scoring.slope_heads;
  if (const Tensor& slopes = options.alibi_slopes) {
    require(spec.alibi, "alibi_slopes is given, expected alibi to be set with it");
    slopes.expect_type(DType::kFloat32);
    slopes.expect_shape({shape.qo_heads}, "[num_qo_heads]");
    scoring.slopes = slopes.data<const float>();
    scoring.slope_stride = slopes.stride(0);
  }
  if (const Tensor& sinks = options.sinks) {
    scoring.sink_dtype = sinks.float_type();
    sinks.expect_shape({shape.qo_heads}, "[num_qo_heads]");
    scoring.sinks = sinks.data();
    scoring.sink_stride = sinks.stride(0);
  }
  return scoring;
}

}  // namespace

void RunOptions::declare(Declaration& op) const {
  op.input("mask", mask,
           "bool [tokens, width], or uint8 with eight keys to a byte from the lowest bit: which of its "
           "request's last keys a token sees")
      .optional();
  op.option("mask_width", mask_width, "the keys in a row of a packed mask; -1 for all its bits");
  op.input("sinks", sinks,
           "float32, float16 or bfloat16 [num_qo_heads]: a score that joins the softmax, with no value")
      .optional();
  op.input("alibi_slopes", alibi_slopes, "float32 [num_qo_heads], in place of the standard slopes")
      .optional();
  q_scale.declare(op, "q_scale", "q_scales");
  k_scale.declare(op, "k_scale", "k_scales");
  v_scale.declare(op, "v_scale", "v_scales");
}

void check_queries(const Tensor& q, int64_t dim, const char* axes, const Shape& shape, const Call& call) {
  if (call.on_gpu() && shape.dtype == DType::kFloat32) {
    fail(ErrorKind::kType, "dtype is float32, expected float16 or bfloat16 on a GPU");
  }
  q.expect_shape({kAnySize, shape.qo_heads, dim}, axes);
  require(q.size(0) <= shape.max_tokens, q.name(), " has ", q.size(0),
          " tokens, expected at most the plan's max_tokens = ", shape.max_tokens);
}

void check_rows(const Tensor& tensor, DType dtype, const Shape& shape, const Call& call) {
  tensor.expect_type(dtype);
  tensor.expect_dense_rows();
  const int bytes = is_fp8(dtype) && !shape.has_whole_fp8_packs() ? 8 : 16;
  require(!call.on_gpu() || tensor.rows_aligned_to(bytes), tensor.name(),
          " has rows that do not start at multiples of ", bytes, " bytes, which attention on a GPU needs");
}

TokenArray token_array(const Tensor& tensor) {
  return tensor ? TokenArray{tensor.data(), tensor.stride(0), tensor.stride(1)} : TokenArray{};
}

RunParams run_params(const AttentionSpec& spec, const RunInputs& inputs, Call& call) {
  const Tensor &q = inputs.q, &k = inputs.k, &v = inputs.v, &out = inputs.out;
  const Shape& shape = spec.shape;
  check_queries(q, shape.head_dim, "[tokens, num_qo_heads, head_dim]", shape, call);
  KvAxes(spec, inputs).check(k, shape);
  expect_like(v, k, shape.head_dim_v);
  expect_like(out, q, shape.head_dim_v);
  check_rows(q, shape.q_dtype, shape, call);
  check_rows(k, shape.kv_dtype, shape, call);
  check_rows(v, shape.kv_dtype, shape, call);
  check_rows(out, shape.dtype, shape, call);
  return params_of_checked_rows(spec, inputs, call);
}

RunParams params_of_checked_rows(const AttentionSpec& spec, const RunInputs& inputs, Call& call) {
  const auto& [q, k, v, page_table, page_indptr, out, lse, options] = inputs;
  const Shape& shape = spec.shape;
  const KvAxes axes(spec, inputs);
  for (const Tensor* tensor : {&k, &v}) {
    require(call.is_dry_run() || !certainly_overlap(out, *tensor), "out shares memory with ", tensor->name(),
            ", expected separate arrays");
  }
  if (lse) {
    lse.expect_type(DType::kFloat32);
    lse.expect_shape({q.size(0), shape.qo_heads},
                     spec.is_latent() ? "[tokens, num_heads]" : "[tokens, num_qo_heads]");
    expect_apart(call, lse, page_table);
  }
  const Scoring scoring = scoring_of(spec, options, call);
  const bool adjusts_scores = shape.bends_scores || options.q_scale.array || options.k_scale.array;
  const double scale = adjusts_scores ? 1 : spec.sm_scale * options.q_scale.scalar * options.k_scale.scalar;
  return {
      .group = Divisor(shape.group()),
      .tokens = static_cast<int32_t>(q.size(0)),
      .q = token_array(q),
      .out = token_array(out),
      .lse = token_array(lse),
      .k = axes.array(k),
      .v = axes.array(v),
      .table = page_table_of(inputs, axes),
      .scale_log2 = static_cast<float>(clamped<double>(scale * std::numbers::log2e, kLeastScale, FLT_MAX)),
      .adjusts_scores = adjusts_scores,
      .adjusts_rows = options.sinks || options.v_scale.array || options.v_scale.scalar != 1,
      .block_keys = shape.sparse ? Divisor(spec.sparsity.block_keys) : Divisor(),
      .mask = mask_of(options, q.size(0)),
      .rope = spec.rope,
      .scoring = scoring,
  };
}

}  // namespace kernrt::ffi
