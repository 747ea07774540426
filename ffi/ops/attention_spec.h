// The configurations of attention and of MLA, and a plan's bounds, as callers give them and once they are
// checked.
#pragma once

#include "ffi/runtime/call.h"
#include "kernels/attention/choose.h"
#include "kernels/mla/params.h"

namespace kernrt::ffi {

// What the library must know of a user's variant, whose kernels it does not hold.
enum VariantTraits : int32_t { kHasVariant = 1, kBendsScores = 2, kLimitsKeys = 4 };

// The bounds are filled in by with_capacity.
struct AttentionSpec : attention::Layout {
  attention::Overrides overrides;
  bool head_major, alibi;
  double sm_scale, soft_cap;
  attention::Rope rope;
  int32_t variant;  // VariantTraits

  bool is_latent() const { return mla::is_latent(shape); }
  attention::Config config_of(const attention::Shape& part, const Call& call) const;
  // The one that needs the most scratch.
  attention::Config largest_config_of(const attention::Shape& part) const;
};

struct AttentionConfig {
  static constexpr const char* kName = "attention_config";
  static constexpr const char* kPythonName = "Attention";
  int64_t num_qo_heads = 0, num_kv_heads = 0, head_dim = 0, head_dim_v = 0, window_left = -1;
  std::string_view dtype = "bfloat16", kv_dtype = "", out_dtype = "", layout = "NHD";
  bool causal = false, alibi = false, batch_invariant = false;
  double sm_scale = 0, soft_cap = 0, rope_theta = 0, rope_scale = 1;
  int64_t ctas = 0, heads_per_cta = 0, min_share = 0, cluster = 0, portable = 0, sm_bytes_per_ns = 0;
  int64_t variant = 0;

  void declare(Declaration& record) const;
  // Those that no tensor's shape or dtype tells.
  void declare_options(Declaration& record) const;

  AttentionSpec checked() const;
};

struct MlaConfig {
  static constexpr const char* kName = "mla_config";
  static constexpr const char* kPythonName = "MLA";
  int64_t num_heads = 0;
  std::string_view dtype = "bfloat16", kv_dtype = "";
  double sm_scale = 0;
  bool causal = true, batch_invariant = false;
  int64_t ctas = 0, min_share = 0, portable = 0;

  void declare(Declaration& record) const;
  AttentionSpec checked() const;
};

// "name=value,name=value" with the fields of an AttentionConfig, or "mla:" and then those of an MlaConfig.
AttentionSpec parse_config(std::string_view text);

struct PlanCapacity {
  static constexpr const char* kName = "plan_capacity";
  int64_t batch_size = 0, max_tokens = -1, max_qo_len = -1, max_kv_len = -1;
  int64_t prefix_levels = 0, max_prefix_groups = -1;
  int64_t block_queries = 0, block_keys = 0, max_block_rows = 0, max_blocks = 0;

  void declare(Declaration& record) const;
};

AttentionSpec with_capacity(AttentionSpec spec, const PlanCapacity& capacity);

inline int32_t bounded(const char* name, int64_t value, int64_t low, int64_t high) {
  require(value >= low && value <= high, name, " is ", value, ", expected ", low, " to ", high);
  return static_cast<int32_t>(value);
}

}  // namespace kernrt::ffi
