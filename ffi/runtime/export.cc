#include "ffi/runtime/export.h"

#include <map>

namespace kernrt::ffi {
namespace {

thread_local std::string last_error;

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

int declarations(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  std::string list;
  for (const auto& [name, json] : published_json()) list += (list.empty() ? "" : ",") + json;
  return return_text("[" + list + "]", result);
}

int cuda_archs(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
#ifdef KERNRT_CUDA_ARCHS
  return return_text(KERNRT_CUDA_ARCHS, result);
#else
  return return_text("", result);
#endif
}

// One line for each GPU.
int gpus(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  return guarded_for_ffi("gpus", [&] {
    std::string lines;
    for (int index = 0; index < gpu_count(); ++index) lines += describe_gpu(index) + "\n";
    return_text(lines, result);
  });
}

int version(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  return return_text(KERNRT_VERSION, result);
}

}  // namespace

int return_text(const std::string& text, TVMFFIAny* result) {
  const TVMFFIByteArray bytes = bytes_of(text);
  return TVMFFIStringFromByteArray(&bytes, result);
}

int report_to_c(const char* name) noexcept {
  const Error error = error_in_flight(name);
  last_error = error.what();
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

bool register_function(const char* name, TVMFFISafeCallType function) {
  TVMFFIObjectHandle object = nullptr;
  if (TVMFFIFunctionCreate(nullptr, function, nullptr, &object) != 0) return false;
  const std::string global_name = std::string("kernrt.") + name;
  const TVMFFIByteArray bytes = bytes_of(global_name);
  const int status = TVMFFIFunctionSetGlobal(&bytes, object, /*allow_override=*/1);
  TVMFFIObjectDecRef(object);
  return status == 0;
}

}  // namespace kernrt::ffi

KERNRT_EXPORT_FUNCTION(declarations, kernrt::ffi::declarations);
KERNRT_EXPORT_FUNCTION(cuda_archs, kernrt::ffi::cuda_archs);
KERNRT_EXPORT_FUNCTION(gpus, kernrt::ffi::gpus);
KERNRT_EXPORT_FUNCTION(version, kernrt::ffi::version);

KERNRT_EXPORTED const char* kernrt_last_error() { return kernrt::ffi::last_error.c_str(); }
KERNRT_EXPORTED const char* kernrt_version() { return KERNRT_VERSION; }
