// The one exception that kernrt throws. It never crosses the library's boundary.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace kernrt {

enum class ErrorKind { kValue, kType, kRuntime };

struct Error : std::runtime_error {
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind(kind) {}
  ErrorKind kind;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(kind, message.str());
}

// The parts are formatted only on failure, so pass values and not strings built from them.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(ErrorKind::kValue, parts...);
}

}  // namespace kernrt
