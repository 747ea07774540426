// Which tokens each step computes, and in which pages they lie. Prompts are read in chunks, beside decodes.
#pragma once

#include <cstdint>
#include <vector>

#include "config.h"

inline constexpr int64_t kPageSize = 16;

using Ids = std::vector<int64_t>;

// The most that any step needs.
struct Limits {
  int64_t requests, tokens, kv_len, pages;
};

struct Step {
  // For each token.
  Ids token_ids, positions, slots;
  // For each request. The page table's rows are padded to one length.
  Ids qo_indptr{0}, kv_lens, seeds, page_table;
};

class Scheduler {
 public:
  // A completion also ends at one of the config's EOS ids, and where the model's context does.
  Scheduler(const std::vector<Ids>& prompts, const Config& config, int64_t max_new_tokens,
            int64_t token_budget, int64_t seed);

  const Limits& limits() const { return limits_; }
  // It has no tokens once every request has ended.
  Step next_step();
  void finish_step(const Ids& next_tokens);
  std::vector<Ids> completions() const;

 private:
  struct Request {
    Ids tokens, pages;
    // The last token generated is never cached, so max_kv_len is one less than the most tokens.
    int64_t prompt_len, max_kv_len, seed, kv_len;
    bool has_ended;
  };

  std::vector<Request> requests_;
  std::vector<Request*> running_;
  std::set<int64_t> eos_ids_;
  Limits limits_{};
  int64_t used_pages_ = 0;
};
