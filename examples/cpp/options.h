// The command line.
#pragma once

#include <optional>
#include <string>

#include "llama.h"

struct Options {
  std::string model, device = "cpu";
  const FloatType* type = nullptr;
  std::vector<Ids> prompts;
  int64_t max_new_tokens = 32, token_budget = 512, seed = 0;
  Sampling sampling;
};

extern const char kUsage[];

// Nothing for --help.
std::optional<Options> parse_options(const std::vector<std::string>& words);
