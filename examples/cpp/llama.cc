#include "llama.h"

#include <algorithm>

#include "error.h"

namespace {

using kernrt::check;
using kernrt::defaults;

constexpr DLDataType kUint8{kDLUInt, 8, 1}, kInt32{kDLInt, 32, 1}, kInt64{kDLInt, 64, 1};

kernrt::Attention make_attention(const Config& config, const FloatType& type) {
  auto fields = defaults(kernrt_attention_config_init);
  fields.num_qo_heads = config.num_qo_heads;
  fields.num_kv_heads = config.num_kv_heads;
  fields.head_dim = config.head_dim;
  fields.dtype = type.name;
  fields.causal = 1;
  return kernrt::Attention(fields);
}

void project(const Linear& linear, const Tensor& x, const Tensor& out) {
  auto args = defaults(kernrt_linear_args_init);
  args.x = x;
  args.weight = linear.weight;
  args.bias = linear.bias;
  args.out = out;
  check(kernrt_linear(&args, nullptr));
}

void rmsnorm(const Tensor& x, const Tensor& weight, double eps, const Tensor& out) {
  auto args = defaults(kernrt_rmsnorm_args_init);
  args.x = x;
  args.weight = weight;
  args.eps = eps;
  args.out = out;
  check(kernrt_rmsnorm(&args, nullptr));
}

void add_rmsnorm(const Tensor& x, const Tensor& residual, const Tensor& weight, double eps) {
  auto args = defaults(kernrt_add_rmsnorm_args_init);
  args.x = x;
  args.residual = residual;
  args.weight = weight;
  args.eps = eps;
  check(kernrt_add_rmsnorm(&args, nullptr));
}

}  // namespace

// Attention bounds the heads, and the checkpoint must bear out the other sizes, before any buffer is made.
Llama::Llama(const std::filesystem::path& folder, const Config& config, const Limits& limits, DLDevice device,
             const FloatType& type)
    : config_(config),
      device_(device),
      attention_(make_attention(config, type)),
      weights_(load_weights(folder, config, device, type)),
      mixed_(make_schedule(limits, limits.tokens)),
      decode_(make_schedule(limits, 1)) {
  auto floats = [&](Tensor::Shape shape) { return Tensor(device, type.dtype, shape); };
  // What a request has not written is never used, so the cache may start dirty.
  const Tensor::Shape cache{limits.pages, kPageSize, config.num_kv_heads, config.head_dim};
  for (int64_t layer = 0; layer < config.num_layers; ++layer)
    caches_.push_back({floats(cache), floats(cache)});

  const int64_t tokens = limits.tokens, requests = limits.requests;
  const int64_t table_width = limits.kv_len / kPageSize + 1;
  indices_ = Tensor(device, kInt64, {2 * tokens + (3 + table_width) * requests + 1});
  x_ = floats({tokens, config.hidden_size});
  residual_ = floats({tokens, config.hidden_size});
  qkv_ = floats({tokens, config.num_qo_heads + 2 * config.num_kv_heads, config.head_dim});
  q_ = floats({tokens, config.num_qo_heads, config.head_dim});
  attended_ = floats({tokens, config.num_qo_heads, config.head_dim});
  gate_up_ = floats({tokens, 2 * config.mlp_size});
  gated_ = floats({tokens, config.mlp_size});
  last_rows_ = floats({requests, config.hidden_size});
  logits_ = floats({requests, config.vocab_size});
  next_tokens_ = Tensor(device, kInt32, {requests});
  sample_scratch_ = Tensor(device, kUint8, {0});
}

Llama::Schedule Llama::make_schedule(const Limits& limits, int64_t max_qo_len) const {
  auto capacity = defaults(kernrt_plan_capacity_init);
  capacity.batch_size = limits.requests;
  capacity.max_tokens = std::min(limits.tokens, limits.requests * max_qo_len);
  capacity.max_qo_len = max_qo_len;
  capacity.max_kv_len = limits.kv_len;
  const Tensor workspace(device_, kUint8, {attention_.workspace_size(capacity)});
  kernrt::Plan plan(attention_, capacity, *workspace);
  const Tensor scratch(device_, kUint8, {plan.scratch_size()});
  return {workspace, std::move(plan), scratch};
}

Ids Llama::run(const Step& step, const Sampling& sampling) {
  const int64_t tokens = step.token_ids.size(), requests = step.kv_lens.size(), hidden = config_.hidden_size;
  const bool is_decode = tokens == requests;
  const Inputs inputs = upload(step);
  const Tensor x = x_.view({tokens, hidden}), residual = residual_.view({tokens, hidden});
  embed(step.token_ids, residual);

  Schedule& schedule = is_decode ? decode_ : mixed_;
  auto lengths = defaults(kernrt_plan_update_args_init);
  lengths.kv_lens = inputs.kv_lens;
  lengths.qo_indptr = inputs.qo_indptr;
  schedule.plan.update(lengths);

  const std::vector<Layer>& layers = weights_.layers;
  rmsnorm(residual, layers[0].attention_norm, config_.norm_eps, x);
  for (size_t at = 0; at < layers.size(); ++at) {
    attend(at, schedule, inputs, x, tokens);
    add_rmsnorm(x, residual, layers[at].mlp_norm, config_.norm_eps);
    feed_forward(layers[at], x, tokens);
    // The norm that follows a layer is fused with that layer's last addition.
    const Tensor& next_norm = at + 1 < layers.size() ? layers[at + 1].attention_norm : weights_.final_norm;
    add_rmsnorm(x, residual, next_norm, config_.norm_eps);
  }

  for (int64_t request = 0; request < requests && !is_decode; ++request) {
    last_rows_.view({hidden}, request).write(x.view({hidden}, step.qo_indptr[request + 1] - 1).data());
  }
  const Tensor logits = logits_.view({requests, config_.vocab_size});
  project(weights_.head, is_decode ? x : last_rows_.view({requests, hidden}), logits);
  return sample(logits, inputs, requests, sampling);
}

// One copy takes them all.
Llama::Inputs Llama::upload(const Step& step) const {
  Ids packed;
  auto append = [&](const Ids& values, Tensor::Shape shape) {
    const Tensor view = indices_.view(shape, packed.size());
    packed.insert(packed.end(), values.begin(), values.end());
    return view;
  };
  const int64_t tokens = step.token_ids.size(), requests = step.kv_lens.size(),
                entries = step.page_table.size();
  const Inputs inputs{
      append(step.positions, {tokens}),       append(step.slots, {tokens}),
      append(step.qo_indptr, {requests + 1}), append(step.kv_lens, {requests}),
      append(step.seeds, {requests}),         append(step.page_table, {requests, entries / requests})};
  indices_.view({static_cast<int64_t>(packed.size())}).write(packed.data());
  return inputs;
}

void Llama::embed(const Ids& token_ids, const Tensor& residual) const {
  const int64_t row_bytes = weights_.embedding.size() / config_.vocab_size;
  Bytes rows;
  for (const int64_t id : token_ids) {
    const auto row = weights_.embedding.begin() + id * row_bytes;
    rows.insert(rows.end(), row, row + row_bytes);
  }
  residual.write(rows.data());
}

void Llama::attend(size_t layer, const Schedule& schedule, const Inputs& inputs, const Tensor& x,
                   int64_t tokens) const {
  const int64_t heads = config_.num_qo_heads, all_heads = heads + 2 * config_.num_kv_heads,
                dim = config_.head_dim;
  const Tensor qkv = qkv_.view({tokens, all_heads, dim}), q = q_.view({tokens, heads, dim});
  const Tensor attended = attended_.view({tokens, heads, dim});
  project(weights_.layers[layer].qkv, x, qkv.view({tokens, all_heads * dim}));

  auto append = defaults(kernrt_rope_and_append_qkv_args_init);
  append.qkv = qkv;
  append.out = q;
  append.positions = inputs.positions;
  append.slots = inputs.slots;
  append.k_cache = caches_[layer].k;
  append.v_cache = caches_[layer].v;
  append.theta = config_.rope.theta;
  append.rope_scale = config_.rope.rope_scale;
  append.original_context = config_.rope.original_context;
  append.low_freq_factor = config_.rope.low_freq_factor;
  append.high_freq_factor = config_.rope.high_freq_factor;
  check(kernrt_rope_and_append_qkv(&append, nullptr));

  auto args = defaults(kernrt_plan_run_args_init);
  args.q = q;
  args.k = caches_[layer].k;
  args.v = caches_[layer].v;
  args.page_table = inputs.page_table;
  args.out = attended;
  args.scratch = schedule.scratch;
  schedule.plan.run(args);
  project(weights_.layers[layer].attention_out, attended.view({tokens, heads * dim}), x);
}

void Llama::feed_forward(const Layer& layer, const Tensor& x, int64_t tokens) const {
  const Tensor gate_up = gate_up_.view({tokens, 2 * config_.mlp_size}),
               gated = gated_.view({tokens, config_.mlp_size});
  project(layer.gate_up, x, gate_up);
  auto args = defaults(kernrt_silu_and_mul_args_init);
  args.x = gate_up;
  args.out = gated;
  check(kernrt_silu_and_mul(&args, nullptr));
  project(layer.down, gated, x);
}

Ids Llama::sample(const Tensor& logits, const Inputs& inputs, int64_t requests, const Sampling& sampling) {
  const Tensor out = next_tokens_.view({requests});
  auto args = defaults(kernrt_sample_args_init);
  args.logits = logits;
  args.out = out;
  // With the length as the offset, a request draws the same numbers however it is batched.
  args.seeds = inputs.seeds;
  args.offsets = inputs.kv_lens;
  args.temperature = sampling.temperature;
  args.top_k = sampling.top_k;
  args.top_p = sampling.top_p;
  int64_t scratch_bytes = 0;
  check(kernrt_sample_scratch_size(&args, &scratch_bytes));
  if (scratch_bytes > sample_scratch_.bytes()) sample_scratch_ = Tensor(device_, kUint8, {scratch_bytes});
  args.scratch = sample_scratch_;
  check(kernrt_sample(&args, nullptr));

  std::vector<int32_t> ids(requests);
  out.read(ids.data());
  if (std::count(ids.begin(), ids.end(), -1))
    fail("the logits are NaN: the weights are damaged, or overflow the dtype");
  return {ids.begin(), ids.end()};
}
