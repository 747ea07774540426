#include "tensor.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "error.h"

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

#ifdef WITH_CUDA
void check(cudaError_t status, const char* attempt) {
  if (status != cudaSuccess) fail("cannot ", attempt, ": ", cudaGetErrorString(status));
}
#endif

std::shared_ptr<void> allocate([[maybe_unused]] DLDevice device, int64_t bytes) {
  void* memory = nullptr;
#ifdef WITH_CUDA
  if (device.device_type == kDLCUDA) {
    check(cudaMalloc(&memory, bytes), "allocate on the GPU");
    return {memory, cudaFree};
  }
#endif
  memory = std::malloc(bytes);
  if (!memory) fail("cannot allocate ", bytes, " bytes");
  return {memory, [](void* each) { std::free(each); }};
}

void copy([[maybe_unused]] DLDevice device, void* to, const void* from, int64_t bytes) {
#ifdef WITH_CUDA
  if (device.device_type == kDLCUDA)
    return check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copy on the GPU");
#endif
  std::memcpy(to, from, bytes);
}

}  // namespace

DLDevice open_device(const std::string& name) {
  if (name == "cpu") return {kDLCPU, 0};
#ifdef WITH_CUDA
  check(cudaSetDevice(0), "use --device cuda");
  return {kDLCUDA, 0};
#else
  fail("cannot use --device cuda: CMake found no CUDA toolkit for this build");
#endif
}

Tensor::Tensor(DLDevice device, DLDataType dtype, Shape shape, const void* values)
    : shape_(std::move(shape)) {
  description_.device = device;
  description_.dtype = dtype;
  memory_ = allocate(device, std::max<int64_t>(bytes(), 1));
  description_.data = memory_.get();
  if (values) write(values);
}

Tensor Tensor::view(Shape shape, int64_t first_row) const {
  Tensor viewed = *this;
  viewed.description_.data = static_cast<char*>(data()) + bytes() / shape_[0] * first_row;
  viewed.shape_ = std::move(shape);
  return viewed;
}

void Tensor::write(const void* from) const { copy(description_.device, data(), from, bytes()); }

void Tensor::read(void* to) const { copy(description_.device, to, data(), bytes()); }

int64_t Tensor::bytes() const {
  int64_t bytes = description_.dtype.bits / 8;
  for (const int64_t size : shape_) bytes *= size;
  return bytes;
}

Tensor::operator const DLTensor*() const& {
  // Here, since a copy has its shape elsewhere.
  description_.ndim = static_cast<int32_t>(shape_.size());
  description_.shape = const_cast<int64_t*>(shape_.data());
  return memory_ ? &description_ : nullptr;
}
