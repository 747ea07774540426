// All-reduce's exports. A handle is a number that is never used again, so a compiled program that outlives it
// gets an error.
#include <unistd.h>

#include <map>
#include <mutex>

#include "ffi/ops/all_reduce_group.h"
#include "ffi/ops/apart.h"
#include "ffi/ops/norm_arguments.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/all_reduce/params.h"

namespace kernrt::ffi {
namespace {

class Groups {
 public:
  intptr_t add(Group group) {
    const std::lock_guard lock(mutex_);
    by_handle_[++last_handle_] = std::make_shared<Group>(std::move(group));
    return last_handle_;
  }

  std::shared_ptr<const Group> find(intptr_t handle) {
    const std::lock_guard lock(mutex_);
    const auto found = by_handle_.find(handle);
    require(found != by_handle_.end(), "the handle ", handle == 0 ? "is NULL" : "has been closed");
    require(found->second->process_id == getpid(),
            "the handle is that of a parent process, expected one that this process has made");
    return found->second;
  }

  // The caller frees it, outside the lock, since that waits for the GPU.
  std::shared_ptr<const Group> remove(intptr_t handle) {
    const std::lock_guard lock(mutex_);
    auto node = by_handle_.extract(handle);
    return node ? std::move(node.mapped()) : nullptr;
  }

 private:
  std::mutex mutex_;
  std::map<intptr_t, std::shared_ptr<const Group>> by_handle_;
  intptr_t last_handle_ = 0;
};

// Never destroyed: CUDA may have gone by then, and the system frees all of it.
Groups& groups() {
  static Groups& all = *new Groups;
  return all;
}

struct Collective {
  Tensor after;
  int64_t handle = 0, forced_shots = 0;

  void declare(Declaration& op) const {
    op.input("after", after, "any array, never read: a compiler orders the call after what wrote it")
        .optional()
        .not_in_c_struct();
    op.option("handle", handle, "the address of a KernrtAllReduce").not_in_c_struct();
    op.option("_shots", forced_shots, "").not_in_c_struct();
  }

  void launch(Call& call, const Tensor& x, all_reduce::Params params) const {
    constexpr int64_t kMostBytes = int64_t{1} << 34;
    const std::shared_ptr<const Group> group = groups().find(handle);
    const DLDevice device = call.device();
    // JAX's dry run does not know which GPU it is.
    require(device.device_type == group->device.device_type &&
                (call.is_dry_run() || device.device_id == group->device.device_id),
            "x is on ", DeviceName{device}, ", expected the handle's device, ", DeviceName{group->device});
    const RowShape& shape = params.shape;
    require(shape.rows == 0 || shape.packs() <= kMostBytes / kPackBytes / shape.rows, "x has shape ",
            x.shape(), ", expected at most 16 GiB");
    require(forced_shots >= 0 && forced_shots <= 2, "_shots is ", forced_shots, ", expected 0 to 2");
    if (call.is_dry_run()) return;
    group->check();
    if (x.numel() == 0) return;
    params.board = group->board.get();
    params.forced_shots = static_cast<int32_t>(forced_shots);
    params.waits = call.checks_values();
    call.launch(params);
    if (params.waits) group->check();
  }
};

struct Sum {
  static constexpr const char* kName = "all_reduce_sum";
  Tensor x, out;
  Collective collective;

  void declare(Declaration& op) const {
    op.doc("out = the sum of all ranks' x: in fp32, in the order of the ranks, and rounded once.");
    op.input("x", x, "[..., width], float16, bfloat16 or float32, of one shape on all ranks").rowwise();
    op.output("out", out, "like x, and may be x").rowwise();
    collective.declare(op);
  }

  void run(Call& call) const {
    const DType dtype = x.float_type();
    x.expect_dense_rows();
    expect_rows_like(out, x);
    collective.launch(call, x,
                      {.shape = {count_rows(x, 1), x.size(-1), dtype, is_in_packs(x) && is_in_packs(out)},
                       .x = rows_of(x, 1),
                       .out = rows_of(out, 1)});
  }
};

struct SumAndAddRmsNorm : RmsArguments {
  static constexpr const char* kName = "all_reduce_sum_and_add_rmsnorm";
  Collective collective;

  void declare(Declaration& op) const {
    op.doc("x becomes the rounded sum of all ranks' x, and add_rmsnorm follows.");
    op.updated("x", x, "[..., width], float16, bfloat16 or float32, of one shape on all ranks").rowwise();
    op.updated("residual", residual, "like x").rowwise();
    op.input("weight", weight, "[width], of x's dtype");
    declare_options(op);
    collective.declare(op);
  }

  void run(Call& call) const {
    expect_apart(call, residual, weight);
    collective.launch(call, x,
                      {.shape = checked_shape(), .x = rows_of(x, 1), .out = rows_of(x, 1), .norm = input()});
  }
};

template <class Method>
int run_method(void* handle, const void* args, void* stream) {
  return guarded_for_c(Method::kName, [&] {
    Method method = from_c_struct<Method>(args);
    method.collective.handle = reinterpret_cast<intptr_t>(handle);
    run_on_stream(method, stream);
  });
}

}  // namespace

KERNRT_EXPORTED int kernrt_all_reduce_create(const void* config,
                                             int (*all_gather)(void*, const void*, void*, size_t),
                                             void* context, void** handle) {
  return guarded_for_c("all_reduce_create", [&] {
    require(handle != nullptr, "all_reduce is NULL, expected where to store the handle");
    *handle = nullptr;
    require(all_gather != nullptr, "all_gather is NULL");
    auto gather = [&](const void* own, void* all, size_t bytes) {
      return all_gather(context, own, all, bytes) == 0;
    };
    *handle =
        reinterpret_cast<void*>(groups().add(join_group(from_c_struct<AllReduceConfig>(config), gather)));
  });
}

KERNRT_EXPORTED void kernrt_all_reduce_destroy(void* handle) {
  groups().remove(reinterpret_cast<intptr_t>(handle));
}

KERNRT_EXPORTED int kernrt_all_reduce_sum(void* handle, const void* args, void* stream) {
  return run_method<Sum>(handle, args, stream);
}

KERNRT_EXPORTED int kernrt_all_reduce_sum_and_add_rmsnorm(void* handle, const void* args, void* stream) {
  return run_method<SumAndAddRmsNorm>(handle, args, stream);
}

KERNRT_EXPORTED int kernrt_all_reduce_check(const void* handle) {
  return guarded_for_c("all_reduce_check",
                       [&] { groups().find(reinterpret_cast<intptr_t>(handle))->check(); });
}

}  // namespace kernrt::ffi

KERNRT_EXPORT_RECORD(all_reduce_config, kernrt::ffi::AllReduceConfig);
KERNRT_EXPORT_METHOD(all_reduce_sum, kernrt::ffi::Sum);
KERNRT_EXPORT_METHOD(all_reduce_sum_and_add_rmsnorm, kernrt::ffi::SumAndAddRmsNorm);
