#include "ffi/ops/cache_arguments.h"
#include "ffi/runtime/export.h"

namespace kernrt::ffi {
namespace {

struct AppendKv {
  static constexpr const char* kName = "append_kv";
  Tensor k, v;
  CacheArguments caches;

  void declare(Declaration& op) const {
    op.doc("Stores each token's keys and values, divided by their scales, in its slot of a paged cache.");
    op.input("k", k, "[..., heads, dim], float16, bfloat16, float32, or the FP8 dtype of the caches");
    op.input("v", v, "[..., heads, dim_v], of k's dtype");
    caches.declare(op);
  }

  void run(Call& call) const { call.launch(caches.checked(call, k, v)); }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(append_kv, kernrt::ffi::AppendKv);
