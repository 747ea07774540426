// A dense tensor that shares its memory with its views. tensor.cc is all that differs between the devices.
#pragma once

#include <dlpack/dlpack.h>

#include <memory>
#include <string>
#include <vector>

// "cpu" or "cuda".
DLDevice open_device(const std::string& name);

class Tensor {
 public:
  using Shape = std::vector<int64_t>;

  // An absent tensor.
  Tensor() = default;
  // It holds `values`, which are on the host, unless that is null.
  Tensor(DLDevice device, DLDataType dtype, Shape shape, const void* values = nullptr);

  // A view of `shape`, no larger than what is left, from the row `first_row` on.
  Tensor view(Shape shape, int64_t first_row = 0) const;

  // The other memory is on the host or this device. A copy follows the work on the default stream.
  void write(const void* from) const;
  void read(void* to) const;

  void* data() const { return description_.data; }
  int64_t bytes() const;

  // For the arguments of an op, so never of a temporary.
  operator const DLTensor*() const&;
  operator const DLTensor*() const&& = delete;

 private:
  std::shared_ptr<void> memory_;
  Shape shape_;
  mutable DLTensor description_{};
};
