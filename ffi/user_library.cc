// Stands in a user's library for library.cc and the thread pool.
#include <atomic>
#include <exception>

#include "ffi/runtime/export.h"
#include "ffi/runtime/services.h"
#include "kernels/common/thread_pool.h"

namespace kernrt {

// An op's name may be that of a built-in one, or of its own earlier version. So the loader registers it.
bool ffi::register_function(const char*, TVMFFISafeCallType) { return false; }

void detail::run_in_pool(int64_t count, int64_t grain, RangeFunction function, const void* body) {
  struct Loop {
    RangeFunction function;
    const void* body;
    std::atomic_flag failed{};
    std::exception_ptr failure{};
  } loop{function, body};

  const KernrtRangeFunction run_range = [](void* context, int64_t begin, int64_t end) {
    Loop& loop = *static_cast<Loop*>(context);
    try {
      loop.function(loop.body, begin, end);
      return 0;
    } catch (...) {
      if (!loop.failed.test_and_set()) loop.failure = std::current_exception();
      return 1;
    }
  };
  const int status = kernrt_parallel_for(count, grain, run_range, &loop);
  if (loop.failure) std::rethrow_exception(loop.failure);
  if (status != 0) fail(status == 1 ? ErrorKind::kValue : ErrorKind::kRuntime, kernrt_last_error());
}

}  // namespace kernrt

KERNRT_EXPORT_FUNCTION(declarations, kernrt::ffi::return_declarations);
