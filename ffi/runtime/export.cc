#include "ffi/runtime/export.h"

#include <map>

#include "ffi/runtime/services.h"

namespace kernrt::ffi {
namespace {

// Filled while the library loads, and only read afterwards.
std::map<std::string, std::string>& published_json() {
  static std::map<std::string, std::string> by_name;
  return by_name;
}

Error error_in_flight(const char* name) {
  const std::string prefix = std::string(name) + ": ";
  try {
    throw;
  } catch (const Error& error) {
    return {error.kind, prefix + error.what()};
  } catch (const std::exception& error) {
    return {ErrorKind::kRuntime, prefix + error.what()};
  } catch (...) {
    return {ErrorKind::kRuntime, prefix + "unknown exception"};
  }
}

TVMFFIByteArray bytes_of(std::string_view text) { return {text.data(), text.size()}; }

}  // namespace

int return_text(const std::string& text, TVMFFIAny* result) {
  const TVMFFIByteArray bytes = bytes_of(text);
  return TVMFFIStringFromByteArray(&bytes, result);
}

int report_to_c(const char* name) noexcept {
  const Error error = error_in_flight(name);
  kernrt_set_last_error(error.what());
  return 1 + static_cast<int>(error.kind);  // KernrtStatus
}

int report_to_ffi(const char* name) noexcept {
  constexpr const char* kPythonNames[] = {"ValueError", "TypeError", "RuntimeError"};
  const Error error = error_in_flight(name);
  const TVMFFIByteArray kind = bytes_of(kPythonNames[static_cast<int>(error.kind)]);
  const TVMFFIByteArray message = bytes_of(error.what()), no_backtrace = bytes_of("");
  TVMFFIObjectHandle raised = nullptr;
  if (TVMFFIErrorCreate(&kind, &message, &no_backtrace, &raised) == 0) {
    TVMFFIErrorSetRaised(raised);
    TVMFFIObjectDecRef(raised);
  }
  return -1;
}

bool publish(const Declaration& declaration, const char* form) {
  return published_json().emplace(declaration.name(), declaration.to_json(form)).second;
}

int return_declarations(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  std::string list;
  for (const auto& [name, json] : published_json()) list += (list.empty() ? "" : ",") + json;
  return return_text("[" + list + "]", result);
}

}  // namespace kernrt::ffi
