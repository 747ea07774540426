#include "ffi/ops/attention_spec.h"

#include <cmath>
#include <numbers>

#include "kernels/mla/choose.h"

namespace kernrt::ffi {
namespace {

using namespace attention;

double positive(const char* name, double value) {
  require(value >= 1e-30 && value <= 1e30, name, " is ", value,
          ", expected a positive number from 1e-30 to 1e30");
  return value;
}

void set_head_sizes(const AttentionConfig& config, Shape& shape) {
  auto is_small = [](int64_t dim) { return dim > 0 && dim <= 256 && dim % 8 == 0; };
  const int64_t dim = config.head_dim, dim_v = config.head_dim_v == 0 ? dim : config.head_dim_v;
  require(is_small(dim) || dim == kMaxHeadDim, "head_dim is ", dim,
          ", expected a multiple of 8 up to 256, or 512");
  require(is_small(dim_v) || dim_v == dim, "head_dim_v is ", dim_v,
          ", expected a multiple of 8 up to 256, or 512 with a head_dim of 512");
  shape.head_dim = static_cast<int32_t>(dim);
  shape.head_dim_v = static_cast<int32_t>(dim_v);
}

void set_dtypes(const AttentionConfig& config, Shape& shape) {
  shape.q_dtype = parse_dtype("dtype", config.dtype);
  const bool narrow = is_fp8(shape.q_dtype);
  shape.kv_dtype = config.kv_dtype.empty() ? shape.q_dtype : parse_dtype("kv_dtype", config.kv_dtype);
  if (shape.kv_dtype != shape.q_dtype && (narrow || !is_fp8(shape.kv_dtype))) {
    fail(ErrorKind::kType, "kv_dtype is '", config.kv_dtype, "', expected ", config.dtype,
         narrow ? ", like dtype" : ", float8_e4m3fn or float8_e5m2");
  }
  const DType usual = narrow ? DType::kBFloat16 : shape.q_dtype;
  shape.dtype = config.out_dtype.empty() ? usual : parse_dtype("out_dtype", config.out_dtype);
  if (shape.dtype != usual && !(narrow && shape.dtype == DType::kFloat16)) {
    fail(ErrorKind::kType, "out_dtype is '", config.out_dtype, "', expected ",
         narrow ? "bfloat16 or float16" : config.dtype, " with a dtype of ", config.dtype);
  }
}

Rope rope_of(const AttentionConfig& config) {
  if (config.rope_theta == 0) {
    require(config.rope_scale == 1, "rope_scale is ", config.rope_scale, ", expected 1 without rope_theta");
    return {};
  }
  return {.first_frequency = std::numbers::inv_pi / 2 / positive("rope_scale", config.rope_scale),
          .ratio = std::pow(positive("rope_theta", config.rope_theta), -2. / config.head_dim)};
}

Sharing sharing_of(const Shape& shape, const PlanCapacity& capacity) {
  const int32_t levels = bounded("prefix_levels", capacity.prefix_levels, 0, kMaxLevels);
  const int32_t groups = bounded("max_prefix_groups", capacity.max_prefix_groups, -1, kMaxBatch);
  if (levels == 0) {
    require(groups <= 0, "max_prefix_groups is ", groups, ", expected prefix_levels with it");
    return {};
  }
  require(!shape.invariant, "shared prefixes change the order of sums, expected none with batch_invariant");
  require(!shape.sparse, "both a block pattern and shared prefixes are given, expected at most one of them");
  return {levels, groups == -1 ? shape.batch : groups};
}

Sparsity sparsity_of(const PlanCapacity& capacity) {
  if ((capacity.block_queries | capacity.block_keys | capacity.max_block_rows | capacity.max_blocks) == 0)
    return {};
  return {bounded("block_queries", capacity.block_queries, 1, kMaxKvLen),
          bounded("block_keys", capacity.block_keys, 1, kMaxKvLen),
          bounded("max_block_rows", capacity.max_block_rows, 0, kMaxBatch),
          bounded("max_blocks", capacity.max_blocks, 0, INT32_MAX)};
}

void expect_plain(const PlanCapacity& capacity) {
  for (const auto& [name, value] : {std::pair{"prefix_levels", capacity.prefix_levels},
                                    {"block_queries", capacity.block_queries},
                                    {"block_keys", capacity.block_keys},
                                    {"max_block_rows", capacity.max_block_rows},
                                    {"max_blocks", capacity.max_blocks}}) {
    require(value == 0, name, " is ", value, ", expected 0: MLA has no shared prefixes or block patterns");
  }
}

template <class Record>
AttentionSpec parsed(std::string_view text) {
  Record config;
  declaration_of<Record>().read_text(text, &config);
  return config.checked();
}

}  // namespace

Config AttentionSpec::config_of(const Shape& part, const Call& call) const {
  const Gpu* gpu = call.on_gpu() && !call.is_dry_run() ? &gpu_at(call.device().device_id) : nullptr;
  if (is_latent()) return gpu ? mla::choose(part, *gpu, overrides) : mla::choose_for_cpu(part, overrides);
  Config config = gpu ? choose(part, *gpu, overrides) : choose_for_cpu(part, overrides);
  config.skips_keys = variant & kLimitsKeys;
  return config;
}

Config AttentionSpec::largest_config_of(const Shape& part) const {
  return is_latent() ? mla::choose_largest(part) : choose_largest(part, overrides);
}

void AttentionConfig::declare(Declaration& record) const {
  record.doc("What stays the same from step to step. Head counts are those of one shard.");
  record.option("num_qo_heads", num_qo_heads, "a multiple of num_kv_heads");
  record.option("num_kv_heads", num_kv_heads, "at least 1");
  record.option("head_dim", head_dim, "of q and k: a multiple of 8 up to 256, or 512");
  record.option("head_dim_v", head_dim_v, "of v and the output; 0 for head_dim");
  record.option("dtype", dtype,
                "of q: float16, bfloat16, float8_e4m3fn or float8_e5m2; on the CPU also float32");
  record.option("kv_dtype", kv_dtype, "of k and v: an FP8 type, or empty for dtype");
  record.option("out_dtype", out_dtype,
                "with a dtype of FP8, float16 or bfloat16; empty for dtype, or for bfloat16 with FP8");
  declare_options(record);
  record.option("_ctas", ctas, "").not_in_c_struct();
  record.option("_heads_per_cta", heads_per_cta, "").not_in_c_struct();
  record.option("_min_share", min_share, "").not_in_c_struct();
  record.option("_cluster", cluster, "").not_in_c_struct();
  record.option("_portable", portable, "").not_in_c_struct();
  record.option("_sm_bytes_per_ns", sm_bytes_per_ns, "").not_in_c_struct();
  record.option("_variant", variant, "").not_in_c_struct();
}

void AttentionConfig::declare_options(Declaration& record) const {
  record.option("causal", causal, "a query sees the keys up to its own, counted from the request's end");
  record.option("window_left", window_left, "a query sees at most this many keys before its own; -1 for all");
  record.option("soft_cap", soft_cap, "a score x becomes soft_cap * tanh(x / soft_cap); 0 for none");
  record.option("alibi", alibi,
                "adds a head's slope times the key's position less the query's to each score");
  record.option("rope_theta", rope_theta, "rotates q and k as they are read, in halves; 0 for no rotation");
  record.option("rope_scale", rope_scale, "divides the positions for that rotation");
  record.option("sm_scale", sm_scale, "multiplies the scores; 0 for 1 / sqrt(head_dim)");
  record.option("layout", layout, "NHD or HND: the order of the token and head axes of k and v");
  record.option("batch_invariant", batch_invariant,
                "a token's bits do not depend on the batch, or on how its request was chunked");
}

AttentionSpec AttentionConfig::checked() const {
  constexpr int64_t kMaxHeads = 4096;
  AttentionSpec spec{};
  Shape& shape = spec.shape;
  shape.qo_heads = bounded("num_qo_heads", num_qo_heads, 1, kMaxHeads);
  shape.kv_heads = bounded("num_kv_heads", num_kv_heads, 1, kMaxHeads);
  require(shape.qo_heads % shape.kv_heads == 0, "num_qo_heads is ", shape.qo_heads,
          ", expected a multiple of num_kv_heads = ", shape.kv_heads);
  set_head_sizes(*this, shape);
  set_dtypes(*this, shape);
  require(window_left >= -1, "window_left is ", window_left, ", expected 0 or more, or -1 for no window");
  shape.window_left =
      window_left == -1 ? kNoWindow : static_cast<int32_t>(lesser<int64_t>(window_left, kNoWindow));
  shape.causal = causal;
  shape.rotates = rope_theta != 0;
  spec.variant = bounded("_variant", variant, 0, 7);
  // No variant has the kernel that multiplies in FP8.
  shape.bends_scores =
      soft_cap != 0 || alibi || (spec.variant & kBendsScores) || (spec.variant && is_fp8(shape.q_dtype));
  shape.invariant = batch_invariant;
  spec.overrides = {bounded("_ctas", ctas, 0, kMaxCtas),
                    bounded("_heads_per_cta", heads_per_cta, 0, 4),
                    bounded("_min_share", min_share, 0, INT32_MAX),
                    bounded("_cluster", cluster, -1, 8),
                    bounded("_portable", portable, 0, 1),
                    bounded("_sm_bytes_per_ns", sm_bytes_per_ns, -1, INT32_MAX)};
  spec.head_major = is_head_major(layout);
  spec.alibi = alibi;
  spec.sm_scale =
      sm_scale == 0 ? 1 / std::sqrt(static_cast<double>(head_dim)) : positive("sm_scale", sm_scale);
  spec.soft_cap = soft_cap == 0 ? 0 : positive("soft_cap", soft_cap);
  spec.rope = rope_of(*this);
  return spec;
}

void MlaConfig::declare(Declaration& record) const {
  record.doc("What stays the same from step to step in multi-head latent attention.");
  record.option("num_heads", num_heads, "on this shard, 1 to 128");
  record.option("dtype", dtype,
                "of the queries and the output: float16 or bfloat16; on the CPU also float32");
  record.option("sm_scale", sm_scale, "multiplies the scores; must be set");
  record.option("kv_dtype", kv_dtype, "of the cache: an FP8 type, or empty for dtype");
  record.option("causal", causal, "a query sees the keys up to its own, counted from the request's end");
  record.option("batch_invariant", batch_invariant,
                "a token's bits do not depend on the batch, or on how its request was chunked");
  record.option("_ctas", ctas, "").not_in_c_struct();
  record.option("_min_share", min_share, "").not_in_c_struct();
  record.option("_portable", portable, "").not_in_c_struct();
}

AttentionSpec MlaConfig::checked() const {
  if (is_fp8(parse_dtype("dtype", dtype))) {
    fail(ErrorKind::kType, "dtype is '", dtype,
         "', expected float16, bfloat16 or float32; only kv_dtype may be FP8");
  }
  const AttentionConfig on_latents{.num_qo_heads = bounded("num_heads", num_heads, 1, mla::kMaxHeads),
                                   .num_kv_heads = 1,
                                   .head_dim = mla::kLatentDim,
                                   .dtype = dtype,
                                   .kv_dtype = kv_dtype,
                                   .causal = causal,
                                   .batch_invariant = batch_invariant,
                                   .sm_scale = positive("sm_scale", sm_scale),
                                   .ctas = ctas,
                                   .min_share = min_share,
                                   .portable = portable};
  AttentionSpec spec = on_latents.checked();
  spec.shape.head_dim = mla::kKeyDim;
  return spec;
}

AttentionSpec parse_config(std::string_view text) {
  constexpr std::string_view kLatent = "mla:";
  return text.starts_with(kLatent) ? parsed<MlaConfig>(text.substr(kLatent.size()))
                                   : parsed<AttentionConfig>(text);
}

void PlanCapacity::declare(Declaration& record) const {
  record.doc("Bounds on every batch that a plan will hold. Its size and its launches depend on these alone.");
  record.option("batch_size", batch_size, "the most requests");
  record.option("max_tokens", max_tokens, "the most rows of q; -1 for one query in each request");
  record.option("max_qo_len", max_qo_len, "the most queries in one request; -1 promises nothing");
  record.option("max_kv_len", max_kv_len, "the most keys in one request; -1 promises nothing");
  record.option("prefix_levels", prefix_levels, "the levels of shared prefixes that every update will give");
  record.option("max_prefix_groups", max_prefix_groups, "the most groups in a level; -1 for batch_size");
  record.option("block_queries", block_queries,
                "the height of a block of a sparse pattern; 0 for no pattern");
  record.option("block_keys", block_keys, "its width");
  record.option("max_block_rows", max_block_rows, "the most rows of blocks in all requests together");
  record.option("max_blocks", max_blocks, "the most entries of block_indices");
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
  if (spec.is_latent()) expect_plain(capacity);
  spec.sparsity = sparsity_of(capacity);
  shape.sparse = spec.sparsity.block_keys > 0;
  spec.sharing = sharing_of(shape, capacity);
  require(!spec.variant || spec.sharing.levels == 0,
          "shared prefixes are given, expected none with a variant: they run requests as one");
  return spec;
}

}  // namespace kernrt::ffi
