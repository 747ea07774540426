// A Llama-architecture config.json.
#pragma once

#include <cstdint>
#include <filesystem>
#include <set>

// As kernrt names them, with its defaults.
struct Rope {
  double theta = 1e4, rope_scale = 1;
  int64_t original_context = -1;
  double low_freq_factor = 1, high_freq_factor = 4;
};

struct Config {
  int64_t vocab_size, hidden_size, mlp_size, num_layers, num_qo_heads, num_kv_heads, head_dim, context;
  double norm_eps;
  bool has_attention_bias, has_mlp_bias, has_tied_head;
  Rope rope;
  std::set<int64_t> eos_ids;
};

Config read_config(const std::filesystem::path& folder);
