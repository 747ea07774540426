// One call of an op: its device and stream, and the checks that hold for every op.
//
// An op's `run(Call&)` checks its arguments, fills its params and ends with `call.launch(params)`. The same
// function serves as a dry run, which reads no array's memory, launches nothing and finds the scratch size.
#pragma once

#include <vector>

#include "ffi/runtime/declaration.h"
#include "kernels/common/device.h"
#include "kernels/common/plain_launch.h"

namespace kernrt::ffi {

// That a DLTensor has a shape which can be read, and a device which kernrt runs on.
void check_description(const Tensor& tensor);

class Call {
 public:
  enum class Mode { kRun, kDryRun };

  // Refuses missing tensors, mixed devices, and written tensors that overlap.
  Call(const Declaration& declaration, const void* op, Mode mode);

  void set_stream(void* stream) { stream_ = stream; }
  DLDevice device() const { return device_; }
  bool on_gpu() const { return device_.device_type == kDLCUDA; }
  bool is_dry_run() const { return mode_ == Mode::kDryRun; }

  // The size must not depend on which GPU it is: JAX asks before it knows.
  void* take_scratch(const Tensor& scratch, int64_t bytes);
  int64_t scratch_bytes() const { return scratch_bytes_; }

  // Whether bad values in arrays must raise: on the CPU, and under KERNRT_CHECK=1 outside graph capture.
  bool checks_values() const;
  // If checks_values(): the host address of the tensor's first element, valid during this call.
  const void* on_host(const Tensor& tensor);
  IndexArray indices_on_host(const Tensor& tensor);

  // Calls the family's run_cpu(params) or run_cuda(params, stream), found in the namespace of Params.
  template <class Params>
  void launch(const Params& params) const {
    constexpr bool kRunsOnCpu = requires { run_cpu(params); };
    constexpr bool kRunsOnGpu = requires(Stream stream) { run_cuda(params, stream); };
    static_assert(kRunsOnCpu || kRunsOnGpu || !kBuiltWithCuda,
                  "declare run_cpu(const Params&) or run_cuda(const Params&, const kernrt::Stream&) in the "
                  "namespace of Params");
    if (!(on_gpu() ? kRunsOnGpu : kRunsOnCpu)) refuse_device(kBuiltWithCuda);
    if (is_dry_run()) return;
    if (!on_gpu()) {
      if constexpr (kRunsOnCpu) run_cpu(params);
      return;
    }
    const Gpu& gpu = gpu_at(device_.device_id);
    if constexpr (kBuiltWithCuda && kRunsOnGpu) {
      const DeviceGuard guard(gpu.index);
      run_cuda(params, Stream{stream_, gpu});
      check_plain_launches();
    } else {
      refuse_device(kBuiltWithCuda);
    }
  }

 private:
  [[noreturn]] void refuse_device(bool built_with_cuda) const;

  Mode mode_;
  DLDevice device_{kDLCPU, 0};
  void* stream_ = nullptr;
  int64_t scratch_bytes_ = 0;
  std::vector<std::vector<char>> host_copies_;
};

}  // namespace kernrt::ffi
