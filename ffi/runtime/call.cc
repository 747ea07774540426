#include "ffi/runtime/call.h"

#include <cstdlib>

#include "ffi/runtime/overlap.h"

namespace kernrt::ffi {
namespace {

// Page-locked host memory is host memory.
DLDevice device_of(const Tensor& tensor) {
  const DLDevice device = tensor.device();
  return device.device_type == kDLCPU || device.device_type == kDLCUDAHost ? DLDevice{kDLCPU, 0} : device;
}

void check_memory(const Tensor& tensor, bool written) {
  if (tensor.numel() == 0) return;
  require(tensor.raw().data != nullptr, tensor.name(), " has shape ", tensor.shape(), " and no memory");
  const int element = greater(tensor.element_bytes(), 1);
  require(reinterpret_cast<uintptr_t>(tensor.data()) % element == 0, tensor.name(), " starts at ",
          tensor.data(), ", expected a multiple of its element size, ", element);
  for (int axis = 0; written && axis < tensor.ndim(); ++axis) {
    require(tensor.size(axis) == 1 || tensor.stride(axis) != 0, tensor.name(),
            " is written, and has stride 0 on axis ", axis, ", expected separate memory for each element");
  }
  require(!written || !certainly_overlaps_itself(tensor), tensor.name(),
          " is written, and has strides that overlap for its shape, ", tensor.shape(),
          "; expected separate memory for each element");
}

// `out=x`: an op reads each element of an input before it writes the element in the same place. The
// written rows `a` may be the first part of the rows `b`.
bool is_same_view(const Tensor& a, const Tensor& b) {
  if (a.data() != b.data() || a.ndim() != b.ndim() || a.element_bytes() != b.element_bytes()) return false;
  for (int axis = 0; axis < a.ndim() - 1; ++axis) {
    if (a.size(axis) != b.size(axis) || a.stride(axis) != b.stride(axis)) return false;
  }
  return a.ndim() == 0 || (a.size(-1) <= b.size(-1) && (a.size(-1) == 1 || a.stride(-1) == b.stride(-1)));
}

void check_overlaps(const Declaration& declaration, const void* op) {
  for (const Argument& written : declaration.arguments()) {
    if (!written.is_written() || !member_of<Tensor>(op, written)) continue;
    const Tensor& target = member_of<Tensor>(op, written);
    for (const Argument& other : declaration.arguments()) {
      if (&other == &written || !other.is_tensor() || !member_of<Tensor>(op, other)) continue;
      const Tensor& source = member_of<Tensor>(op, other);
      if (!certainly_overlap(target, source)) continue;
      require(!other.is_written(), written.name, " and ", other.name,
              " are both written, and share memory; expected separate arrays");
      require(written.kind != Kind::kScratch, written.name, " overlaps ", other.name,
              "; expected separate memory");
      require(is_same_view(target, source), written.name, " is written, and overlaps ", other.name,
              "; expected separate memory or the very same view");
    }
  }
}

}  // namespace

void check_description(const Tensor& tensor) {
  const DLTensor& raw = tensor.raw();
  require(raw.ndim == 0 || (raw.ndim > 0 && raw.shape != nullptr), tensor.name(), " has ndim ", raw.ndim,
          " and no shape to match");
  int64_t count = 1;
  for (int axis = 0; axis < raw.ndim; ++axis) {
    require(raw.shape[axis] >= 0, tensor.name(), " has size ", raw.shape[axis], " on axis ", axis,
            ", expected 0 or more");
    require(!__builtin_mul_overflow(count, raw.shape[axis], &count), tensor.name(), " has shape ",
            tensor.shape(), ", expected fewer than 2^63 elements");
  }
  const DLDevice device = device_of(tensor);
  require(device.device_type == kDLCPU || device.device_type == kDLCUDA, tensor.name(), " is on ",
          DeviceName{device}, ", expected the CPU or a CUDA GPU");
}

Call::Call(const Declaration& declaration, const void* op, Mode mode) : mode_(mode) {
  const char* first = nullptr;
  for (const Argument& argument : declaration.arguments()) {
    if (!argument.is_tensor()) continue;
    const Tensor& tensor = member_of<Tensor>(op, argument);
    if (!tensor) {
      if (!argument.is_optional) fail(ErrorKind::kType, argument.name, " is missing, expected an array");
      continue;
    }
    check_description(tensor);
    if (!is_dry_run()) check_memory(tensor, argument.is_written());
    const DLDevice device = device_of(tensor);
    if (first == nullptr) {
      first = argument.name;
      device_ = device;
    }
    require(device.device_type == device_.device_type && device.device_id == device_.device_id, argument.name,
            " is on ", DeviceName{device}, ", expected the device of ", first, ", ", DeviceName{device_});
  }
  if (!is_dry_run()) check_overlaps(declaration, op);
}

void* Call::take_scratch(const Tensor& scratch, int64_t bytes) {
  scratch_bytes_ = bytes;
  if (is_dry_run() || bytes == 0) return nullptr;
  require(bool{scratch}, "scratch is missing, expected at least ", bytes, " bytes");
  scratch.expect_bytes(bytes);
  return scratch.data();
}

void Call::refuse_device(bool built_with_cuda) const {
  require(on_gpu(), "the arrays are on the CPU, and the op has no run_cpu; expected them on a GPU");
  fail(ErrorKind::kValue, "the arrays are on ", DeviceName{device_}, ", and the op ",
       built_with_cuda ? "has no run_cuda" : "was compiled without CUDA", "; expected them on the CPU");
}

bool Call::checks_values() const {
  static const bool requested = [] {
    const char* setting = std::getenv("KERNRT_CHECK");
    return setting != nullptr && *setting != '\0' && std::string_view(setting) != "0";
  }();
  return !is_dry_run() && (!on_gpu() || (requested && !is_capturing(stream_)));
}

const void* Call::on_host(const Tensor& tensor) {
  if (!tensor || !on_gpu()) return tensor.data();
  const auto [begin, end] = tensor.extent();
  std::vector<char>& copy = host_copies_.emplace_back(end - begin);
  const DeviceGuard guard(device_.device_id);
  if (!copy.empty()) copy_to_host(copy.data(), tensor.data<char>() + begin, copy.size(), stream_);
  return copy.data() - begin;
}

IndexArray Call::indices_on_host(const Tensor& tensor) {
  IndexArray indices = tensor.indices();
  indices.data = on_host(tensor);
  return indices;
}

}  // namespace kernrt::ffi
