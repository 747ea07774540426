#include "kernels/common/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <cfenv>
#include <charconv>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <string_view>
#include <thread>
#include <vector>

#include "kernels/common/error.h"
#include "kernels/common/portable.h"

namespace kernrt {
namespace {

constexpr int kMaxThreads = 1024;
// More ranges than threads, so that uneven items and late threads even out.
constexpr int kRangesPerThread = 8;

// One parallel_for. It lives on its caller's stack.
struct Loop {
  detail::RangeFunction function;
  const void* body;
  int64_t count, range_size;
  // XLA's threads flush denormals. Workers follow the caller, or bits would depend on who took a range.
  std::fenv_t float_environment{};
  std::atomic<int64_t> next{0};
  std::atomic_flag failed{};
  std::exception_ptr failure{};
  int workers = 0;  // guarded by the pool's mutex

  void run_remaining_ranges() noexcept {
    try {
      for (int64_t begin; (begin = next.fetch_add(range_size)) < count;) {
        function(body, begin, lesser(begin + range_size, count));
      }
    } catch (...) {
      next = count;
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  }
};

// Never destroyed, and its threads are detached: so exit waits for nothing, and calls during exit still work.
class Pool {
 public:
  void run(Loop& loop) {
    const int64_t wanted = lesser<int64_t>(ceil_div(loop.count, loop.range_size), thread_count()) - 1;
    std::unique_lock lock(mutex_);
    grow_to(wanted);
    open_loops_.push_back(&loop);
    lock.unlock();
    for (int64_t woken = 0; woken < wanted; ++woken) loop_opened_.notify_one();

    loop.run_remaining_ranges();
    lock.lock();
    std::erase(open_loops_, &loop);
    worker_left_.wait(lock, [&] { return loop.workers == 0; });
  }

 private:
  void grow_to(int64_t workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread([this] { work(); }).detach();
    } catch (const std::system_error&) {
      // At the system's limit on threads, those that exist do the work.
    }
  }

  [[noreturn]] void work() {
    pthread_setname_np(pthread_self(), "kernrt");
    std::unique_lock lock(mutex_);
    while (true) {
      loop_opened_.wait(lock, [this] { return !open_loops_.empty(); });
      Loop& loop = *open_loops_.front();
      ++loop.workers;
      lock.unlock();
      std::fesetenv(&loop.float_environment);
      loop.run_remaining_ranges();
      lock.lock();
      std::erase(open_loops_, &loop);
      if (--loop.workers == 0) worker_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable loop_opened_, worker_left_;
  std::vector<Loop*> open_loops_;
  int workers_ = 0;
};

// A forked child has none of the threads, and perhaps a locked mutex, so it abandons its parent's pool.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

int find_thread_count() {
  if (const char* setting = std::getenv("KERNRT_NUM_THREADS"); setting != nullptr && *setting != '\0') {
    const std::string_view text = setting;
    int count = 0;
    const char* end = std::from_chars(text.begin(), text.end(), count).ptr;
    require(end == text.end() && count >= 1 && count <= kMaxThreads, "KERNRT_NUM_THREADS is '", text,
            "', expected 1 to ", kMaxThreads);
    return count;
  }
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
  return clamped<int>(std::thread::hardware_concurrency(), 1, kMaxThreads);
}

}  // namespace

int thread_count() {
  // Not a guarded static, whose lock a fork could leave held.
  static constinit std::atomic<int> count{0};
  if (count == 0) count = find_thread_count();
  return count;
}

void detail::run_in_pool(int64_t count, int64_t grain, RangeFunction function, const void* body) {
  const int threads = thread_count();
  const int64_t range_size = greater(grain, ceil_div(count, threads * kRangesPerThread));
  if (count <= range_size || threads == 1) return function(body, 0, count);
  Loop loop{function, body, count, range_size};
  std::fegetenv(&loop.float_environment);
  pool->run(loop);
  if (loop.failure) std::rethrow_exception(loop.failure);
}

}  // namespace kernrt
