// The XLA FFI handler that serves every op. One custom call makes a series of calls, by two attributes that
// adapters/_xla_call.py writes:
//   program  for each call: its TVM-FFI global's name, the count of arguments, and each one's Kind and words
//   texts    the names and the string arguments, each ended by a newline
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <exception>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "kernels/common/device.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

// An integer is followed by its value, a real by a double's bits and a text by its offset. An array is
// followed by its buffer, dtype, rank and shape. One that is updated first names the buffer of its old
// values.
enum Kind : int64_t { kAbsent, kInteger, kReal, kText, kArray, kUpdated };

ffi::Error raised_error() {
  TVMFFIObjectHandle raised = nullptr;
  TVMFFIErrorMoveFromRaised(&raised);
  const TVMFFIErrorCell* error = TVMFFIErrorGetCellPtr(raised);
  const std::string kind(error->kind.data, error->kind.size),
      message(error->message.data, error->message.size);
  TVMFFIObjectDecRef(raised);
  return kind == "RuntimeError" ? ffi::Error::Internal(message) : ffi::Error::InvalidArgument(message);
}

class Program {
 public:
  Program(DLDevice device, ffi::RemainingArgs operands, ffi::RemainingRets results,
          ffi::Span<const int64_t> words, std::string_view texts)
      : device_(device), operands_(operands), results_(results), words_(words), texts_(texts) {
    std::ranges::replace(texts_, '\n', '\0');
  }

  ffi::Error run() {
    while (position_ < words_.size()) {
      if (ffi::Error status = make_call(); status.failure()) return status;
    }
    return ffi::Error::Success();
  }

 private:
  static void expect(bool holds) {
    if (!holds) throw std::runtime_error("the attributes of kernrt's custom call do not fit its arrays");
  }

  const int64_t* take(uint64_t count) {
    expect(count <= words_.size() - position_);
    return words_.begin() + std::exchange(position_, position_ + count);
  }

  const char* take_text() {
    const uint64_t offset = *take(1);
    expect(offset < texts_.size());
    return texts_.c_str() + offset;
  }

  // The results are numbered after the operands.
  void* data_of(uint64_t index, size_t bytes) const {
    std::optional<ffi::AnyBuffer> buffer;
    if (index < operands_.size()) {
      if (auto operand = operands_.get<ffi::AnyBuffer>(index)) buffer = *operand;
    } else if (auto result = results_.get<ffi::AnyBuffer>(index - operands_.size())) {
      buffer = **result;
    }
    expect(buffer && bytes <= buffer->size_bytes());
    return buffer->untyped_data();
  }

  DLTensor take_array(bool is_updated) {
    const int64_t old_buffer = is_updated ? *take(1) : 0, buffer = *take(1);
    DLTensor tensor{.device = device_, .dtype = std::bit_cast<DLDataType>(static_cast<uint32_t>(*take(1)))};
    tensor.ndim = static_cast<int32_t>(*take(1));
    tensor.shape = const_cast<int64_t*>(take(tensor.ndim));
    size_t bytes = tensor.dtype.bits / 8;
    for (int32_t axis = 0; axis < tensor.ndim; ++axis) bytes *= tensor.shape[axis];
    tensor.data = data_of(buffer, bytes);
    if (is_updated) carry_over(tensor.data, data_of(old_buffer, bytes), bytes);
    return tensor;
  }

  // Even an operand that is aliased to its result may lie apart, if XLA has fused a loop's slices into the
  // call.
  void carry_over(void* target, const void* source, size_t bytes) const {
    if (source == target || bytes == 0) return;
    if (device_.device_type == kDLCPU) {
      std::memcpy(target, source, bytes);
    } else {
      const kernrt::DeviceGuard guard(device_.device_id);
      kernrt::copy_on_gpu(target, source, bytes, TVMFFIEnvGetStream(kDLCUDA, device_.device_id));
    }
  }

  TVMFFIAny take_argument(DLTensor& tensor) {
    TVMFFIAny value{};
    const int64_t kind = *take(1);
    if (kind == kInteger || kind == kReal) {
      value.type_index = kind == kInteger ? kTVMFFIInt : kTVMFFIFloat;
      value.v_int64 = *take(1);
    } else if (kind == kText) {
      value.type_index = kTVMFFIRawStr;
      value.v_c_str = take_text();
    } else if (kind == kArray || kind == kUpdated) {
      tensor = take_array(kind == kUpdated);
      value.type_index = kTVMFFIDLTensorPtr;
      value.v_ptr = &tensor;
    } else {
      expect(kind == kAbsent);
    }
    return value;
  }

  ffi::Error make_call() {
    const std::string_view function_name = take_text();
    const uint64_t count = *take(1);
    expect(count <= words_.size());
    std::vector<TVMFFIAny> values(count);
    std::vector<DLTensor> tensors(count);
    for (size_t index = 0; index < count; ++index) values[index] = take_argument(tensors[index]);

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

  const DLDevice device_;
  const ffi::RemainingArgs operands_;
  const ffi::RemainingRets results_;
  const ffi::Span<const int64_t> words_;
  std::string texts_;
  size_t position_ = 0;
};

ffi::Error call_on(DLDevice device, auto... arguments) {
  try {
    return Program(device, arguments...).run();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

template <class Binding>
auto with_call_arguments(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<ffi::Span<const int64_t>>("program")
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
