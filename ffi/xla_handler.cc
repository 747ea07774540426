// The XLA FFI handler that serves every op. Its attributes say what to call and with what:
//   function  the name of a TVM-FFI global
//   slots     a (Source, value) pair for each of the function's arguments
//   texts     the string arguments, each ended by a newline
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <cstring>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "kernels/common/device.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

// As in adapters/jax.py. The value is an index, an integer, a double's bits or an offset into `texts`. For
// kUpdated it is the result's index, with that of the aliased operand in the high word.
enum Source : int64_t { kAbsent, kOperand, kResult, kInteger, kReal, kText, kUpdated };

DLDataType to_dlpack(ffi::DataType type) {
  const auto bits = static_cast<uint8_t>(8 * ffi::ByteWidth(type));
  switch (type) {
    case ffi::PRED: return {kDLBool, bits, 1};
    case ffi::S8:
    case ffi::S16:
    case ffi::S32:
    case ffi::S64: return {kDLInt, bits, 1};
    case ffi::U8:
    case ffi::U16:
    case ffi::U32:
    case ffi::U64: return {kDLUInt, bits, 1};
    case ffi::F16:
    case ffi::F32:
    case ffi::F64: return {kDLFloat, bits, 1};
    case ffi::BF16: return {kDLBfloat, bits, 1};
    case ffi::F8E4M3FN: return {kDLFloat8_e4m3fn, bits, 1};
    case ffi::F8E5M2: return {kDLFloat8_e5m2, bits, 1};
    default: return {kDLOpaqueHandle, bits, 1};
  }
}

ffi::Error raised_error() {
  TVMFFIObjectHandle raised = nullptr;
  TVMFFIErrorMoveFromRaised(&raised);
  const TVMFFIErrorCell* error = TVMFFIErrorGetCellPtr(raised);
  const std::string kind(error->kind.data, error->kind.size),
      message(error->message.data, error->message.size);
  TVMFFIObjectDecRef(raised);
  return kind == "RuntimeError" ? ffi::Error::Internal(message) : ffi::Error::InvalidArgument(message);
}

// Within a loop, XLA may fuse slices into a call and so part an operand from the result that it is aliased
// to.
ffi::Error carry_over(const ffi::AnyBuffer& operand, const ffi::AnyBuffer& result, DLDevice device) {
  void *source = operand.untyped_data(), *target = result.untyped_data();
  const size_t bytes = result.size_bytes();
  if (source == target || bytes == 0) return ffi::Error::Success();
  try {
    if (device.device_type == kDLCPU) {
      std::memcpy(target, source, bytes);
    } else {
      const kernrt::DeviceGuard guard(device.device_id);
      kernrt::copy_on_gpu(target, source, bytes, TVMFFIEnvGetStream(kDLCUDA, device.device_id));
    }
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
  return ffi::Error::Success();
}

ffi::Error call_on(DLDevice device, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view function_name, ffi::Span<const int64_t> slots, std::string_view texts) {
  std::string strings(texts);
  std::ranges::replace(strings, '\n', '\0');
  const size_t count = slots.size() / 2;
  std::vector<TVMFFIAny> values(count);
  std::vector<DLTensor> tensors(count);
  for (size_t index = 0; index < count; ++index) {
    const int64_t source = slots[2 * index], value = slots[2 * index + 1];
    std::optional<ffi::AnyBuffer> buffer;
    if (source == kOperand) {
      if (auto operand = operands.get<ffi::AnyBuffer>(value)) buffer = *operand;
    } else if (source == kResult) {
      if (auto result = results.get<ffi::AnyBuffer>(value)) buffer = **result;
    } else if (source == kUpdated) {
      auto operand = operands.get<ffi::AnyBuffer>(value >> 32);
      auto result = results.get<ffi::AnyBuffer>(static_cast<uint32_t>(value));
      if (!operand || !result) return ffi::Error::Internal("an updated array is missing from the call");
      if (ffi::Error status = carry_over(*operand, **result, device); status.failure()) return status;
      buffer = **result;
    } else if (source == kInteger || source == kReal) {
      values[index].type_index = source == kInteger ? kTVMFFIInt : kTVMFFIFloat;
      values[index].v_int64 = value;
    } else if (source == kText && static_cast<size_t>(value) < strings.size()) {
      values[index].type_index = kTVMFFIRawStr;
      values[index].v_c_str = strings.c_str() + value;
    }
    if (!buffer) continue;
    tensors[index] = {.data = buffer->untyped_data(),
                      .device = device,
                      .ndim = static_cast<int32_t>(buffer->dimensions().size()),
                      .dtype = to_dlpack(buffer->element_type()),
                      .shape = const_cast<int64_t*>(buffer->dimensions().begin())};
    values[index].type_index = kTVMFFIDLTensorPtr;
    values[index].v_ptr = &tensors[index];
  }

  const TVMFFIByteArray name{function_name.data(), function_name.size()};
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionGetGlobal(&name, &function) != 0) return raised_error();
  if (function == nullptr)
    return ffi::Error::Internal("no TVM-FFI function is named " + std::string(function_name));
  TVMFFIAny result{};
  const int status = TVMFFIFunctionCall(function, values.data(), static_cast<int32_t>(count), &result);
  TVMFFIObjectDecRef(function);
  return status == 0 ? ffi::Error::Success() : raised_error();
}

template <class Binding>
auto with_call_arguments(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("function")
      .template Attr<ffi::Span<const int64_t>>("slots")
      .template Attr<std::string_view>("texts");
}

constexpr auto call_on_cpu = [](auto... arguments) { return call_on({kDLCPU, 0}, arguments...); };

constexpr auto call_on_gpu = [](void* stream, int32_t gpu, auto... arguments) {
  void* outer_stream = nullptr;
  TVMFFIEnvSetStream(kDLCUDA, gpu, stream, &outer_stream);
  const ffi::Error status = call_on({kDLCUDA, gpu}, arguments...);
  TVMFFIEnvSetStream(kDLCUDA, gpu, outer_stream, nullptr);
  return status;
};

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(kernrt_xla_cpu, call_on_cpu, with_call_arguments(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    kernrt_xla_cuda, call_on_gpu,
    with_call_arguments(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::DeviceOrdinal>()),
    {ffi::Traits::kCmdBufferCompatible});
#pragma GCC visibility pop
