#include "weights.h"

#include "checkpoint.h"

Weights load_weights(const std::filesystem::path& folder, const Config& config, DLDevice device,
                     const FloatType& type) {
  const Checkpoint checkpoint(folder);
  const int64_t hidden = config.hidden_size, mlp = config.mlp_size;
  const int64_t q_width = config.num_qo_heads * config.head_dim,
                kv_width = config.num_kv_heads * config.head_dim;

  // Projections of one input are stacked, to take one product.
  using Parts = std::vector<std::pair<std::string, int64_t>>;
  auto stack = [&](const Parts& parts, const char* suffix, Tensor::Shape shape) {
    Bytes values;
    int64_t total = 0;
    for (const auto& [name, rows] : parts) {
      total += shape[0] = rows;
      const Bytes part = checkpoint.read(name + suffix, shape, type);
      values.insert(values.end(), part.begin(), part.end());
    }
    shape[0] = total;
    return Tensor(device, type.dtype, shape, values.data());
  };
  auto norm = [&](const std::string& name) { return stack({{name, hidden}}, ".weight", {0}); };
  auto linear = [&](const Parts& parts, int64_t columns, bool has_bias) {
    return Linear{stack(parts, ".weight", {0, columns}), has_bias ? stack(parts, ".bias", {0}) : Tensor()};
  };

  Weights weights;
  weights.embedding = checkpoint.read("model.embed_tokens.weight", {config.vocab_size, hidden}, type);
  for (int64_t index = 0; index < config.num_layers; ++index) {
    const std::string prefix = "model.layers." + std::to_string(index) + ".";
    const std::string in_attention = prefix + "self_attn.", in_mlp = prefix + "mlp.";
    const Parts qkv = {{in_attention + "q_proj", q_width},
                       {in_attention + "k_proj", kv_width},
                       {in_attention + "v_proj", kv_width}};
    Layer& layer = weights.layers.emplace_back();
    layer.attention_norm = norm(prefix + "input_layernorm");
    layer.qkv = linear(qkv, hidden, config.has_attention_bias);
    layer.attention_out = linear({{in_attention + "o_proj", hidden}}, q_width, config.has_attention_bias);
    layer.mlp_norm = norm(prefix + "post_attention_layernorm");
    layer.gate_up =
        linear({{in_mlp + "gate_proj", mlp}, {in_mlp + "up_proj", mlp}}, hidden, config.has_mlp_bias);
    layer.down = linear({{in_mlp + "down_proj", hidden}}, mlp, config.has_mlp_bias);
  }
  weights.final_norm = norm("model.norm");
  weights.head =
      config.has_tied_head
          ? Linear{Tensor(device, type.dtype, {config.vocab_size, hidden}, weights.embedding.data()), {}}
          : linear({{"lm_head", config.vocab_size}}, hidden, false);
  return weights;
}
