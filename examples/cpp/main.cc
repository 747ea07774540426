// Generates from a Llama-architecture checkpoint with no Python in the process. llama.cc has kernrt's part.
#include <iostream>

#include "options.h"

namespace {

void generate(const Options& options) {
  const DLDevice device = open_device(options.device);
  const Config config = read_config(options.model);
  Scheduler scheduler(options.prompts, config, options.max_new_tokens, options.token_budget, options.seed);
  Llama model(options.model, config, scheduler.limits(), device, *options.type);
  for (Step step = scheduler.next_step(); !step.token_ids.empty(); step = scheduler.next_step()) {
    scheduler.finish_step(model.run(step, options.sampling));
  }
  for (const Ids& ids : scheduler.completions()) {
    for (size_t at = 0; at < ids.size(); ++at) std::cout << ids[at] << (at + 1 < ids.size() ? ',' : '\n');
  }
}

}  // namespace

int main(int count, char** words) {
  try {
    if (const auto options = parse_options({words + 1, words + count})) {
      generate(*options);
    } else {
      std::cout << kUsage;
    }
    return 0;
  } catch (const std::bad_alloc&) {
    std::cerr << "error: out of memory\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
