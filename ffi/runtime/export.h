// Exports a declared struct to C and to TVM-FFI. Use the macros at global scope.
#pragma once

#include <tvm/ffi/extra/c_env_api.h>

#include "ffi/runtime/call.h"
#include "ffi/runtime/declaration.h"

#define KERNRT_EXPORTED extern "C" __attribute__((visibility("default")))

namespace kernrt::ffi {

// Each handles the exception in flight: it records the message, prefixed with `name`, and returns the code.
int report_to_c(const char* name) noexcept;
int report_to_ffi(const char* name) noexcept;

// Adds a declaration to the list that kernrt.declarations returns. `form` is "op", "method" or "record".
bool publish(const Declaration& declaration, const char* form);
int return_declarations(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result);
// In libkernrt.so, makes a function available as the TVM-FFI global "kernrt.<name>".
bool register_function(const char* name, TVMFFISafeCallType function);

template <class Body>
int guarded_for_c(const char* name, Body&& body) noexcept {
  try {
    body();
    return 0;
  } catch (...) {
    return report_to_c(name);
  }
}

template <class Body>
int guarded_for_ffi(const char* name, Body&& body) noexcept {
  try {
    body();
    return 0;
  } catch (...) {
    return report_to_ffi(name);
  }
}

template <class Op>
void run_on_stream(const Op& op, void* stream) {
  Call call(declaration_of<Op>(), &op, Call::Mode::kRun);
  call.set_stream(stream);
  op.run(call);
}

template <class Op>
int64_t dry_run(const Op& op) {
  Call call(declaration_of<Op>(), &op, Call::Mode::kDryRun);
  op.run(call);
  return call.scratch_bytes();
}

template <class Op>
Op from_c_struct(const void* c_struct, Op op = {}) {
  declaration_of<Op>().read_c_struct(c_struct, &op);
  return op;
}

inline void store_size(int64_t size, int64_t* bytes) {
  require(bytes != nullptr, "bytes is NULL, expected where to store the size");
  *bytes = size;
}

int return_text(const std::string& text, TVMFFIAny* result);

inline void store_result(int64_t value, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->zero_padding = 0;
  result->v_int64 = value;
}

template <class Op>
int run_from_ffi(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny*) {
  return guarded_for_ffi(Op::kName, [&] {
    Op op{};
    declaration_of<Op>().read_ffi(values, count, &op);
    Call call(declaration_of<Op>(), &op, Call::Mode::kRun);
    if (call.on_gpu()) call.set_stream(TVMFFIEnvGetStream(kDLCUDA, call.device().device_id));
    op.run(call);
  });
}

template <class Op>
int dry_run_from_ffi(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny* result) {
  return guarded_for_ffi(Op::kName, [&] {
    Op op{};
    declaration_of<Op>().read_ffi(values, count, &op);
    store_result(dry_run(op), result);
  });
}

}  // namespace kernrt::ffi

// A function of TVM-FFI's calling convention, both in the loaded module and as a global.
#define KERNRT_EXPORT_FUNCTION(name, ...)                                                  \
  KERNRT_EXPORTED int __tvm_ffi_##name(void* self, const TVMFFIAny* values, int32_t count, \
                                       TVMFFIAny* result) {                                \
    return __VA_ARGS__(self, values, count, result);                                       \
  }                                                                                        \
  [[maybe_unused]] static const bool registered_##name =                                   \
      ::kernrt::ffi::register_function(#name, __tvm_ffi_##name)

#define KERNRT_EXPORT_STRUCT(name, Struct, form)                                              \
  KERNRT_EXPORTED void kernrt_##name##_defaults(void* c_struct, size_t size) {                \
    ::kernrt::ffi::declaration_of<Struct>().init_c_struct(c_struct, size);                    \
  }                                                                                           \
  static_assert(std::string_view(Struct::kName) == #name, "kName must be the exported name"); \
  [[maybe_unused]] static const bool published_##name =                                       \
      ::kernrt::ffi::publish(::kernrt::ffi::declaration_of<Struct>(), form)

#define KERNRT_EXPORT_TO_FFI(name, Op)                           \
  KERNRT_EXPORT_FUNCTION(name, ::kernrt::ffi::run_from_ffi<Op>); \
  KERNRT_EXPORT_FUNCTION(name##_scratch_size, ::kernrt::ffi::dry_run_from_ffi<Op>)

// Options alone, such as a handle's configuration: a C struct with its _init.
#define KERNRT_EXPORT_RECORD(name, Record) KERNRT_EXPORT_STRUCT(name, Record, "record")

// An op that C calls through a handle. Its family writes the C functions.
#define KERNRT_EXPORT_METHOD(name, Op)      \
  KERNRT_EXPORT_STRUCT(name, Op, "method"); \
  KERNRT_EXPORT_TO_FFI(name, Op)

#define KERNRT_EXPORT_OP(name, Op)                                                             \
  KERNRT_EXPORTED int kernrt_##name(const void* args, void* stream) {                          \
    using namespace ::kernrt::ffi;                                                             \
    return guarded_for_c(#name, [&] { run_on_stream(from_c_struct<Op>(args), stream); });      \
  }                                                                                            \
  KERNRT_EXPORTED int kernrt_##name##_scratch_size(const void* args, int64_t* bytes) {         \
    using namespace ::kernrt::ffi;                                                             \
    return guarded_for_c(#name, [&] { store_size(dry_run(from_c_struct<Op>(args)), bytes); }); \
  }                                                                                            \
  KERNRT_EXPORT_STRUCT(name, Op, "op");                                                        \
  KERNRT_EXPORT_TO_FFI(name, Op)
