// JSON whose errors name the file and the field. The parser is TVM-FFI's, which kernrt links anyway.
#pragma once

#include <tvm/ffi/any.h>

#include <filesystem>
#include <string>
#include <vector>

class Json {
 public:
  static constexpr int64_t kMaxBytes = 100'000'000;

  // Each expects an object.
  static Json parse(const std::string& text, const std::string& origin);
  static Json read(const std::filesystem::path& path);

  // False for null, and for a field that is absent.
  explicit operator bool() const { return value_ != nullptr; }
  bool is_array() const;

  Json operator[](const std::string& key) const;
  std::vector<std::string> keys() const;
  std::vector<Json> items() const;
  int64_t integer(int64_t least, int64_t most) const;
  double positive() const;
  bool flag() const;
  std::string text() const;

  [[noreturn]] void refuse(const std::string& expected) const;

 private:
  Json(tvm::ffi::Any value, std::string origin, std::string field)
      : value_(std::move(value)), origin_(std::move(origin)), field_(std::move(field)) {}

  template <class Type>
  Type as(const char* expected) const;

  tvm::ffi::Any value_;
  std::string origin_, field_;
};
