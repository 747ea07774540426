#include "scheduler.h"

#include <algorithm>

#include "error.h"

Scheduler::Scheduler(const std::vector<Ids>& prompts, const Config& config, int64_t max_new_tokens,
                     int64_t token_budget, int64_t seed)
    : eos_ids_(config.eos_ids) {
  for (const Ids& prompt : prompts) {
    const int64_t length = prompt.size();
    if (length > config.context) {
      fail("a prompt has ", length, " tokens, and the model's context holds ", config.context);
    }
    for (const int64_t id : prompt) {
      if (id >= config.vocab_size)
        fail("a prompt has token ", id, ", and the model knows only ", config.vocab_size);
    }
    const int64_t max_kv_len = std::min(length + max_new_tokens - 1, config.context);
    requests_.push_back({prompt, {}, length, max_kv_len, seed++, 0, false});
    limits_.tokens = std::min(limits_.tokens + length, token_budget);
    limits_.kv_len = std::max(limits_.kv_len, max_kv_len);
    limits_.pages += (max_kv_len + kPageSize - 1) / kPageSize;
  }
  limits_.requests = std::min<int64_t>(prompts.size(), token_budget);
}

Step Scheduler::next_step() {
  Step step;
  running_.clear();
  int64_t budget = limits_.tokens;
  size_t width = 0;
  // Prompts are read in order, so the decodes come first, and no prefill delays them.
  for (Request& request : requests_) {
    if (request.has_ended || budget == 0) continue;
    for (; request.kv_len < static_cast<int64_t>(request.tokens.size()) && budget > 0; --budget) {
      const int64_t position = request.kv_len++;
      if (position % kPageSize == 0) request.pages.push_back(used_pages_++);
      step.token_ids.push_back(request.tokens[position]);
      step.positions.push_back(position);
      step.slots.push_back(request.pages.back() * kPageSize + position % kPageSize);
    }
    step.qo_indptr.push_back(step.token_ids.size());
    step.kv_lens.push_back(request.kv_len);
    step.seeds.push_back(request.seed);
    width = std::max(width, request.pages.size());
    running_.push_back(&request);
  }
  for (const Request* request : running_) {
    step.page_table.insert(step.page_table.end(), request->pages.begin(), request->pages.end());
    step.page_table.insert(step.page_table.end(), width - request->pages.size(), -1);
  }
  return step;
}

void Scheduler::finish_step(const Ids& next_tokens) {
  for (size_t at = 0; at < running_.size(); ++at) {
    Request& request = *running_[at];
    if (request.kv_len < request.prompt_len) continue;
    request.tokens.push_back(next_tokens[at]);
    request.has_ended = eos_ids_.count(next_tokens[at]) || request.kv_len == request.max_kv_len;
  }
}

std::vector<Ids> Scheduler::completions() const {
  std::vector<Ids> completions;
  for (const Request& request : requests_) {
    completions.emplace_back(request.tokens.begin() + request.prompt_len, request.tokens.end());
  }
  return completions;
}
