#include "options.h"

#include <algorithm>
#include <charconv>

#include "error.h"

const char kUsage[] = R"(usage: generate --model FOLDER --ids ID,ID,... [options]

Continues token ids with a Llama-architecture model, and prints a line of new ids for each prompt.

  --model FOLDER      config.json and safetensors, as Hugging Face stores them
  --ids ID,ID,...     a prompt; repeatable
  --max-new-tokens N  for each prompt (default: 32)
  --temperature T     0 takes the likeliest token (default: 0, or 1 with a filter)
  --top-k K           draw among this many of the likeliest tokens
  --top-p P           draw among the likeliest tokens that make up this share
  --seed N            of the first prompt; the next has N + 1 (default: 0)
  --device cpu|cuda   (default: cpu)
  --dtype NAME        float32, bfloat16 or float16 (default: float32, or bfloat16 on a GPU)
  --token-budget N    the most tokens in a step (default: 512)
)";

namespace {

template <class Number>
Number number(const std::string& name, const std::string& text, Number least, Number most) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !(value >= least && value <= most)) {
    fail(name, " has '", text, "', expected ", std::is_integral_v<Number> ? "an integer" : "a number",
         " from ", least, " to ", most);
  }
  return value;
}

int64_t count(const std::string& name, const std::string& text) {
  return number<int64_t>(name, text, 1, 1 << 30);
}

Ids ids_of(const std::string& text) {
  Ids ids;
  for (size_t begin = 0, end; begin <= text.size(); begin = end + 1) {
    end = std::min(text.find(',', begin), text.size());
    ids.push_back(number<int64_t>("--ids", text.substr(begin, end - begin), 0, INT32_MAX));
  }
  return ids;
}

const FloatType* type_named(const std::string& name) {
  for (const FloatType& type : kFloatTypes) {
    if (name == type.name) return &type;
  }
  fail("--dtype has '", name, "', expected float32, bfloat16 or float16");
}

}  // namespace

std::optional<Options> parse_options(const std::vector<std::string>& words) {
  Options options;
  Sampling& sampling = options.sampling;
  std::optional<double> temperature;
  for (size_t at = 0; at < words.size(); ++at) {
    const std::string& name = words[at];
    auto value = [&] {
      if (++at == words.size()) fail(name, " has no value");
      return words[at];
    };
    if (name == "--help" || name == "-h") {
      return std::nullopt;
    } else if (name == "--model") {
      options.model = value();
    } else if (name == "--ids") {
      options.prompts.push_back(ids_of(value()));
    } else if (name == "--max-new-tokens") {
      options.max_new_tokens = count(name, value());
    } else if (name == "--temperature") {
      temperature = number<double>(name, value(), 0, 1e30);
    } else if (name == "--top-k") {
      sampling.top_k = count(name, value());
    } else if (name == "--top-p") {
      sampling.top_p = number<double>(name, value(), 0, 1);
    } else if (name == "--seed") {
      options.seed = number<int64_t>(name, value(), 0, UINT32_MAX);
    } else if (name == "--device") {
      options.device = value();
    } else if (name == "--dtype") {
      options.type = type_named(value());
    } else if (name == "--token-budget") {
      options.token_budget = count(name, value());
    } else {
      fail(name, " is not an option; --help lists them");
    }
  }
  if (options.model.empty() || options.prompts.empty()) fail("--model and --ids are needed; see --help");
  const bool on_gpu = options.device == "cuda";
  if (!on_gpu && options.device != "cpu") fail("--device has '", options.device, "', expected cpu or cuda");
  if (!options.type) options.type = type_named(on_gpu ? "bfloat16" : "float32");
  if (on_gpu && options.type->bytes() == 4) fail("--dtype is float32, expected bfloat16 or float16 on a GPU");
  sampling.temperature = temperature.value_or(sampling.top_k > 0 || sampling.top_p < 1 ? 1 : 0);
  return options;
}
