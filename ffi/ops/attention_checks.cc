#include "ffi/ops/attention_checks.h"

#include <cmath>
#include <numbers>

#include "ffi/ops/row_layout.h"

namespace kernrt::ffi {
namespace {

using namespace attention;

int32_t bounded(const char* name, int64_t value, int64_t low, int64_t high) {
  require(value >= low && value <= high, name, " is ", value, ", expected ", low, " to ", high);
  return static_cast<int32_t>(value);
}

Config choose_config(const AttentionSpec& spec, const Call& call) {
  if (!call.on_gpu() || call.is_dry_run()) return choose_for_cpu(spec.shape, spec.overrides);
  return choose(spec.shape, gpu_at(call.device().device_id), spec.overrides);
}

void check_lengths(const Shape& shape, int32_t batch, IndexArray kv_lens, IndexArray qo_indptr) {
  for (int32_t index = 0; index < batch; ++index) {
    require(kv_lens[index] >= 0 && kv_lens[index] <= shape.max_kv_len, "kv_lens[", index, "] is ",
            kv_lens[index], ", expected 0 to max_kv_len = ", shape.max_kv_len);
  }
  if (!qo_indptr) return;
  require(qo_indptr[0] == 0, "qo_indptr[0] is ", qo_indptr[0], ", expected 0");
  for (int32_t index = 1; index <= batch; ++index) {
    const int64_t begin = qo_indptr[index - 1], end = qo_indptr[index];
    require(end >= begin && end <= shape.max_tokens, "qo_indptr[", index, "] is ", end, ", expected ", begin,
            " to max_tokens = ", shape.max_tokens);
    require(end - begin <= shape.max_qo_len, "qo_indptr gives request ", index - 1, " ", end - begin,
            " queries, expected at most max_qo_len = ", shape.max_qo_len);
  }
}

void check_rows(const Tensor& tensor, const AttentionSpec& spec, const Call& call) {
  tensor.expect_type(spec.shape.dtype);
  tensor.expect_dense_rows();
  require(!call.on_gpu() || tensor.rows_aligned_to(16), tensor.name(),
          " has rows that do not start at multiples of 16 bytes, which attention on a GPU needs");
}

// The shape of `other`, but for rows of `dim`.
void expect_like(const Tensor& tensor, const Tensor& other, int64_t dim) {
  if (dim == other.size(-1)) return tensor.expect_shape_of(other);
  expect_leading_axes_of(tensor, 1, other, 1);
  require(tensor.size(-1) == dim, tensor.name(), " has shape ", tensor.shape(),
          ", expected a last axis of head_dim_v = ", dim);
}

TokenArray token_array(const Tensor& tensor) {
  return tensor ? TokenArray{tensor.data(), tensor.stride(0), tensor.stride(1)} : TokenArray{};
}

// The axes of k and v. A packed array has no page axis.
struct KvAxes {
  bool paged;
  int slot, head;

  KvAxes(bool paged, bool head_major) : paged(paged), slot(paged + head_major), head(paged + !head_major) {}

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
    return {tensor.data(), paged ? tensor.stride(0) : 0, tensor.stride(slot), tensor.stride(head)};
  }
};

PageTable page_table_of(const AttentionTensors& tensors, const KvAxes& axes) {
  const auto& [q, k, v, ids, indptr, out, lse] = tensors;
  if (!ids) {
    require(!indptr, "page_indptr is given without page_table");
    const int32_t keys = bounded("the number of keys in k", k.size(axes.slot), 0, INT32_MAX);
    return {.form = PageTable::Form::kPacked, .extent = keys, .pages = 1, .page_size = Divisor(INT32_MAX)};
  }
  PageTable table{.ids = ids.indices(),
                  .indptr = indptr.indices(),
                  .pages = bounded("the number of pages in k", k.size(0), 0, INT32_MAX),
                  .page_size = Divisor(bounded("the page size of k", k.size(axes.slot), 1, INT32_MAX))};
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

void check_request_pages(const PageTable& table, int32_t index, const Request& request) {
  const int64_t origin = table.origin_of(index, request);
  if (table.form == PageTable::Form::kPacked) {
    require(origin != PageTable::kTooShort, "k has ", table.extent, " keys, expected at least ",
            int64_t{request.packed_begin} + request.kv_len, " by kv_lens");
    return;
  }
  const bool csr = table.form == PageTable::Form::kCsr;
  if (request.kv_len == 0) return;
  require(index < table.requests, csr ? "page_indptr" : "page_table", " has entries for ", table.requests,
          " requests, expected one for request ", index, " of kv_lens");
  const int64_t page_size = table.page_size.value(), needed = ceil_div(int64_t{request.kv_len}, page_size);
  if (csr) {
    require(origin != PageTable::kTooShort, "page_indptr gives request ", index, " entries ",
            table.indptr[index], " to ", table.indptr[index + 1], ", expected at least ", needed,
            " of page_table's ", table.extent, " for kv_lens[", index, "] = ", request.kv_len);
  }
  require(origin != PageTable::kTooShort, "page_table has ", table.extent,
          " entries a row, expected at least ", needed, " for kv_lens[", index, "] = ", request.kv_len);
  for (int64_t entry = 0; entry < needed; ++entry) {
    const int64_t id = table.page_id(origin, static_cast<int32_t>(entry * page_size));
    require(table.is_page(id), "page_table holds ", id, " as entry ", entry, " of request ", index,
            ", expected a page from 0 to ", table.pages - 1);
  }
}

}  // namespace

void AttentionConfig::declare(Declaration& record) const {
  record.doc("What stays the same from step to step. Head counts are those of one shard.");
  record.option("num_qo_heads", num_qo_heads, "a multiple of num_kv_heads");
  record.option("num_kv_heads", num_kv_heads, "at least 1");
  record.option("head_dim", head_dim, "of q and k: 64, 128 or 256, or 192 with a head_dim_v of 128");
  record.option("dtype", dtype, "float16 or bfloat16; on the CPU also float32");
  record.option("causal", causal, "a query sees the keys up to its own, counted from the request's end");
  record.option("sm_scale", sm_scale, "multiplies the scores; 0 for 1 / sqrt(head_dim)");
  record.option("layout", layout, "NHD or HND: the order of the token and head axes of k and v");
  record.option("head_dim_v", head_dim_v, "of v and the output; 0 for head_dim");
  record.option("_ctas", ctas, "").not_in_c_struct();
  record.option("_heads_per_cta", heads_per_cta, "").not_in_c_struct();
  record.option("_min_share", min_share, "").not_in_c_struct();
  record.option("_cluster", cluster, "").not_in_c_struct();
  record.option("_portable", portable, "").not_in_c_struct();
  record.option("_sm_bytes_per_ns", sm_bytes_per_ns, "").not_in_c_struct();
}

AttentionSpec AttentionConfig::checked() const {
  constexpr int64_t kMaxHeads = 4096;
  const int32_t qo_heads = bounded("num_qo_heads", num_qo_heads, 1, kMaxHeads);
  const int32_t kv_heads = bounded("num_kv_heads", num_kv_heads, 1, kMaxHeads);
  require(qo_heads % kv_heads == 0, "num_qo_heads is ", qo_heads,
          ", expected a multiple of num_kv_heads = ", kv_heads);
  const int64_t dim_v = head_dim_v == 0 ? head_dim : head_dim_v;
  const bool is_uneven = head_dim == 192 && dim_v == 128;
  require(head_dim == 64 || head_dim == 128 || head_dim == 256 || is_uneven, "head_dim is ", head_dim,
          ", expected 64, 128 or 256, or 192 with a head_dim_v of 128");
  require(dim_v == head_dim || is_uneven, "head_dim_v is ", dim_v, ", expected head_dim = ", head_dim,
          ", or 128 with a head_dim of 192");
  require(sm_scale == 0 || (sm_scale >= 1e-30 && sm_scale <= 1e30), "sm_scale is ", sm_scale,
          ", expected a positive number from 1e-30 to 1e30");
  return {
      .shape = {qo_heads, kv_heads, static_cast<int32_t>(head_dim), static_cast<int32_t>(dim_v),
                parse_dtype("dtype", dtype), causal},
      .overrides = {bounded("_ctas", ctas, 0, kMaxCtas), bounded("_heads_per_cta", heads_per_cta, 0, 4),
                    bounded("_min_share", min_share, 0, INT32_MAX), bounded("_cluster", cluster, -1, 16),
                    bounded("_portable", portable, 0, 1),
                    bounded("_sm_bytes_per_ns", sm_bytes_per_ns, -1, INT32_MAX)},
      .head_major = is_head_major(layout),
      .sm_scale = sm_scale == 0 ? 1 / std::sqrt(static_cast<double>(head_dim)) : sm_scale,
  };
}

void PlanCapacity::declare(Declaration& record) const {
  record.doc("Bounds on every batch that a plan will hold. Its size and its launches depend on these alone.");
  record.option("batch_size", batch_size, "the most requests");
  record.option("max_tokens", max_tokens, "the most rows of q; -1 for one query in each request");
  record.option("max_qo_len", max_qo_len, "the most queries in one request; -1 promises nothing");
  record.option("max_kv_len", max_kv_len, "the most keys in one request; -1 promises nothing");
}

AttentionSpec with_capacity(AttentionSpec spec, const PlanCapacity& capacity) {
  Shape& shape = spec.shape;
  auto promise = [](const char* name, int64_t value, int32_t otherwise) {
    require(value >= -1, name, " is ", value, ", expected 0 or more");
    return value == -1 ? otherwise : static_cast<int32_t>(lesser<int64_t>(value, otherwise));
  };
  const bool one_each = capacity.max_tokens == -1;
  shape.batch = bounded("batch_size", capacity.batch_size, 0, kMaxBatch);
  shape.max_tokens =
      bounded("max_tokens", one_each ? shape.batch : capacity.max_tokens, 0, kMaxRows / shape.qo_heads);
  shape.max_qo_len = promise("max_qo_len", one_each && capacity.max_qo_len == -1 ? 1 : capacity.max_qo_len,
                             shape.max_tokens);
  shape.max_kv_len = promise("max_kv_len", capacity.max_kv_len, kMaxKvLen);
  return spec;
}

int64_t workspace_bytes(const AttentionSpec& spec) { return WorkspaceSize(spec.shape).bytes(spec.shape); }

int64_t scratch_bytes(const AttentionSpec& spec) {
  return Scratch(nullptr, spec.shape, choose_largest(spec.shape, spec.overrides)).bytes;
}

PlanParams plan_params(const AttentionSpec& spec, const Tensor& kv_lens, const Tensor& qo_indptr,
                       Call& call) {
  const Shape& shape = spec.shape;
  kv_lens.expect_ndim(1, "[batch]");
  require(kv_lens.size(0) <= shape.batch, "kv_lens has ", kv_lens.size(0),
          " requests, expected at most the plan's ", shape.batch);
  const auto batch = static_cast<int32_t>(kv_lens.size(0));
  if (qo_indptr) {
    qo_indptr.expect_shape({batch + 1}, "[batch + 1]");
  } else {
    require(batch <= shape.max_tokens, "max_tokens is ", shape.max_tokens,
            ", expected at least one for each of ", batch, " requests");
    require(batch == 0 || shape.max_qo_len > 0, "max_qo_len is 0, expected at least 1 without qo_indptr");
  }
  const PlanParams params{.shape = shape,
                          .config = choose_config(spec, call),
                          .batch = batch,
                          .kv_lens = kv_lens.indices(),
                          .qo_indptr = qo_indptr.indices()};
  if (call.checks_values()) {
    check_lengths(shape, batch, call.indices_on_host(kv_lens), call.indices_on_host(qo_indptr));
  }
  return params;
}

RunParams run_params(const AttentionSpec& spec, const AttentionTensors& tensors, const Call& call) {
  const auto& [q, k, v, page_table, page_indptr, out, lse] = tensors;
  const Shape& shape = spec.shape;
  if (call.on_gpu() && shape.dtype == DType::kFloat32) {
    fail(ErrorKind::kType, "dtype is float32, expected float16 or bfloat16 on a GPU");
  }
  q.expect_shape({kAnySize, shape.qo_heads, shape.head_dim}, "[tokens, num_qo_heads, head_dim]");
  require(q.size(0) <= shape.max_tokens, "q has ", q.size(0),
          " tokens, expected at most the plan's max_tokens = ", shape.max_tokens);
  const KvAxes axes(bool{page_table}, spec.head_major);
  axes.check(k, shape);
  expect_like(v, k, shape.head_dim_v);
  expect_like(out, q, shape.head_dim_v);
  for (const Tensor* tensor : {&q, &k, &v, &out}) check_rows(*tensor, spec, call);
  for (const Tensor* tensor : {&k, &v}) {
    require(call.is_dry_run() || !certainly_overlap(out, *tensor), "out shares memory with ", tensor->name(),
            ", expected separate arrays");
  }
  if (lse) {
    lse.expect_type(DType::kFloat32);
    lse.expect_shape({q.size(0), shape.qo_heads}, "[tokens, num_qo_heads]");
  }
  return {
      .shape = shape,
      .config = choose_config(spec, call),
      .group = Divisor(shape.group()),
      .tokens = static_cast<int32_t>(q.size(0)),
      .q = token_array(q),
      .out = token_array(out),
      .lse = token_array(lse),
      .k = axes.array(k),
      .v = axes.array(v),
      .table = page_table_of(tensors, axes),
      .scale_log2 = static_cast<float>(spec.sm_scale * std::numbers::log2e),
  };
}

void check_planned_values(const RunParams& params, const Tensor& plan, const AttentionTensors& tensors,
                          Call& call) {
  const Schedule schedule(const_cast<void*>(call.on_host(plan)), params.shape, params.config);
  const Header& header = *schedule.header;
  require(header.fingerprint == schedule.fingerprint,
          "plan holds no schedule for this configuration and device; expected one that has been planned");
  require(header.refused == 0, "plan holds ", header.refused, " requests whose lengths break its bounds");
  require(header.tokens <= params.tokens, "q has ", params.tokens, " tokens, expected at least the ",
          header.tokens, " that were planned");
  PageTable table = params.table;
  table.ids = call.indices_on_host(tensors.page_table);
  table.indptr = call.indices_on_host(tensors.page_indptr);
  for (int32_t index = 0; index < header.batch; ++index) {
    if (schedule.requests[index].q_len > 0) check_request_pages(table, index, schedule.requests[index]);
  }
}

}  // namespace kernrt::ffi
