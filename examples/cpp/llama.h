// Llama over a paged KV cache, in kernrt's ops. They all go on the default stream.
#pragma once

#include <kernrt/kernrt.hpp>

#include "scheduler.h"
#include "weights.h"

struct Sampling {
  double temperature = 0;
  int64_t top_k = 0;
  double top_p = 1;
};

class Llama {
 public:
  Llama(const std::filesystem::path& folder, const Config& config, const Limits& limits, DLDevice device,
        const FloatType& type);

  // Each request's next token.
  Ids run(const Step& step, const Sampling& sampling);

 private:
  struct Schedule {
    Tensor workspace;
    kernrt::Plan plan;
    Tensor scratch;
  };

  struct Cache {
    Tensor k, v;
  };

  // A step's arrays, on the device.
  struct Inputs {
    Tensor positions, slots, qo_indptr, kv_lens, seeds, page_table;
  };

  Schedule make_schedule(const Limits& limits, int64_t max_qo_len) const;
  Inputs upload(const Step& step) const;
  void embed(const Ids& token_ids, const Tensor& residual) const;
  // Replaces `x` with the output of the layer's attention, or MLP.
  void attend(size_t layer, const Schedule& schedule, const Inputs& inputs, const Tensor& x,
              int64_t tokens) const;
  void feed_forward(const Layer& layer, const Tensor& x, int64_t tokens) const;
  Ids sample(const Tensor& logits, const Inputs& inputs, int64_t requests, const Sampling& sampling);

  Config config_;
  DLDevice device_;
  kernrt::Attention attention_;
  Weights weights_;
  // The promise of one query a request leaves the prefill launch out.
  Schedule mixed_, decode_;
  std::vector<Cache> caches_;
  // Each has room for the largest step.
  Tensor indices_, x_, residual_, qkv_, q_, attended_, gate_up_, gated_, last_rows_, logits_, next_tokens_;
  Tensor sample_scratch_;
};
