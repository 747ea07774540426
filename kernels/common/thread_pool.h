// The CPU kernels' threads. They start on first use, and again in a forked child.
#pragma once

#include <cstdint>

namespace kernrt {

// The most threads that work on one loop, its caller included: KERNRT_NUM_THREADS, or else the number of CPUs
// that the process may use.
int thread_count();

namespace detail {
using RangeFunction = void (*)(const void* body, int64_t begin, int64_t end);
void run_in_pool(int64_t count, int64_t grain, RangeFunction function, const void* body);
}  // namespace detail

// Calls `body(begin, end)` on disjoint ranges that cover [0, count), and returns when all are done. Each
// range but the last has at least `grain` items, so a loop of no more than that runs on the caller alone.
// The cuts vary with the thread count: no result may depend on them.
//
// Many threads may call this at once, and so may `body`. An exception from `body` reaches the caller.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  const detail::RangeFunction function = [](const void* erased, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(erased))(begin, end);
  };
  detail::run_in_pool(count, grain, function, &body);
}

// The grain at which a range of memory-bound rows repays the waking of a thread.
inline int64_t grain_for_rows_of(int64_t elements) {
  constexpr int64_t kElementsPerRange = 1 << 16;
  return 1 + kElementsPerRange / (elements + 1);
}

}  // namespace kernrt
