#include "json.h"

#include <tvm/ffi/extra/json.h>

#include <cmath>
#include <fstream>

#include "error.h"

namespace ffi = tvm::ffi;

namespace {

// The parser recurses, and has no limit of its own.
bool nests_too_deeply(const std::string& text) {
  int64_t depth = 0;
  bool quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char next = text[at];
    if (next == '"') quoted = !quoted;
    if (quoted) {
      at += next == '\\';
    } else if (next == '[' || next == '{') {
      if (++depth > 64) return true;
    } else if (next == ']' || next == '}') {
      --depth;
    }
  }
  return false;
}

}  // namespace

Json Json::parse(const std::string& text, const std::string& origin) {
  if (nests_too_deeply(text)) fail(origin, " is damaged: its JSON nests too deeply");
  ffi::String error;
  const ffi::Any value = ffi::json::Parse(text, &error);
  if (!error.empty()) fail(origin, " is damaged: ", error);
  if (!value.as<ffi::json::Object>()) fail(origin, " is damaged: its JSON is not an object");
  return {value, origin, ""};
}

Json Json::read(const std::filesystem::path& path) {
  if (!is_regular_file(path)) fail("there is no file ", path.string());
  const int64_t bytes = file_size(path);
  if (bytes > kMaxBytes) fail(path.string(), " has ", bytes, " bytes, expected at most ", kMaxBytes);
  std::string text(bytes, '\0');
  if (!std::ifstream(path, std::ios::binary).read(text.data(), bytes)) fail("cannot read ", path.string());
  return parse(text, path.string());
}

template <class Type>
Type Json::as(const char* expected) const {
  const auto value = value_.as<Type>();
  if (!value) refuse(expected);
  return *value;
}

bool Json::is_array() const { return value_.as<ffi::json::Array>().has_value(); }

Json Json::operator[](const std::string& key) const {
  const auto value = as<ffi::json::Object>("an object").Get(ffi::String(key));
  return {value ? *value : ffi::Any(), origin_, field_.empty() ? key : field_ + "." + key};
}

std::vector<std::string> Json::keys() const {
  std::vector<std::string> keys;
  for (const auto& entry : as<ffi::json::Object>("an object"))
    keys.push_back(entry.first.cast<std::string>());
  return keys;
}

std::vector<Json> Json::items() const {
  std::vector<Json> items;
  for (const ffi::Any& item : as<ffi::json::Array>("an array")) {
    items.push_back({item, origin_, field_ + "[" + std::to_string(items.size()) + "]"});
  }
  return items;
}

int64_t Json::integer(int64_t least, int64_t most) const {
  const auto value = value_.as<int64_t>();
  if (!value || *value < least || *value > most) {
    refuse("an integer from " + std::to_string(least) + " to " + std::to_string(most));
  }
  return *value;
}

double Json::positive() const {
  const auto whole = value_.as<int64_t>();
  const double value = whole ? static_cast<double>(*whole) : as<double>("a positive number");
  if (!(value > 0 && std::isfinite(value))) refuse("a positive number");
  return value;
}

bool Json::flag() const { return *this && as<bool>("true or false"); }

std::string Json::text() const { return as<ffi::String>("a string"); }

void Json::refuse(const std::string& expected) const {
  if (!*this) fail(origin_, " has no ", field_, ", expected ", expected);
  fail(origin_, " has ", field_, " ", std::string(ffi::json::Stringify(value_)).substr(0, 200), ", expected ",
       expected);
}
