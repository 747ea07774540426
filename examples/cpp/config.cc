#include "config.h"

#include "json.h"

namespace {

// No product of two sizes overflows.
int64_t size(const Json& field) { return field.integer(1, 1 << 30); }

Json either(const Json& first, const Json& second) { return first ? first : second; }

// Older configs have rope_theta beside rope_scaling, and newer ones both in rope_parameters.
Rope rope_of(const Json& fields) {
  const Json group = either(fields["rope_scaling"], fields["rope_parameters"]);
  auto field = [&](const char* name) { return group ? either(group[name], fields[name]) : fields[name]; };
  if (const Json share = field("partial_rotary_factor"); share && share.positive() != 1) share.refuse("1");
  Rope rope;
  if (const Json theta = field("rope_theta")) rope.theta = theta.positive();
  if (!group) return rope;

  const Json kind = either(group["rope_type"], group["type"]);
  if (!kind || kind.text() == "default") return rope;
  if (kind.text() != "linear" && kind.text() != "llama3") kind.refuse("default, linear or llama3");
  rope.rope_scale = group["factor"].positive();
  if (kind.text() == "llama3") {
    rope.original_context = size(group["original_max_position_embeddings"]);
    rope.low_freq_factor = group["low_freq_factor"].positive();
    rope.high_freq_factor = group["high_freq_factor"].positive();
  }
  return rope;
}

std::set<int64_t> ids_of(const Json& field) {
  std::set<int64_t> ids;
  if (!field) return ids;
  for (const Json& id : field.is_array() ? field.items() : std::vector{field})
    ids.insert(id.integer(-1, INT32_MAX));
  return ids;
}

}  // namespace

Config read_config(const std::filesystem::path& folder) {
  const Json fields = Json::read(folder / "config.json");
  if (const Json type = fields["model_type"]; type.text() != "llama") type.refuse("llama");
  if (const Json gate = fields["hidden_act"]; gate && gate.text() != "silu") gate.refuse("silu");
  if (const Json quantization = fields["quantization_config"]) quantization.refuse("none");
  auto size_or = [&](const char* name, int64_t usual) { return fields[name] ? size(fields[name]) : usual; };

  Config config;
  config.vocab_size = size(fields["vocab_size"]);
  config.hidden_size = size(fields["hidden_size"]);
  config.mlp_size = size(fields["intermediate_size"]);
  config.num_layers = size(fields["num_hidden_layers"]);
  config.num_qo_heads = size(fields["num_attention_heads"]);
  config.num_kv_heads = size_or("num_key_value_heads", config.num_qo_heads);
  config.head_dim = size_or("head_dim", config.hidden_size / config.num_qo_heads);
  config.context = size_or("max_position_embeddings", 2048);
  config.norm_eps = fields["rms_norm_eps"] ? fields["rms_norm_eps"].positive() : 1e-6;
  config.has_attention_bias = fields["attention_bias"].flag();
  config.has_mlp_bias = fields["mlp_bias"].flag();
  config.has_tied_head = fields["tie_word_embeddings"].flag();
  config.rope = rope_of(fields);

  const auto generation = folder / "generation_config.json";
  const Json eos = fields["eos_token_id"];
  config.eos_ids = ids_of(exists(generation) ? either(Json::read(generation)["eos_token_id"], eos) : eos);
  return config;
}
