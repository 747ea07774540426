// Prints the thread count, after checking parallel_for.
#include "kernels/common/thread_pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <latch>
#include <stdexcept>
#include <stop_token>
#include <thread>
#include <vector>

#include "tests/native/expect.h"

using namespace kernrt;

void covers_each_item_once() {
  for (int64_t count : {0, 1, 7, 1000, 4099}) {
    for (int64_t grain : {0, 1, 64, 5000}) {
      std::vector<int> visits(count);
      parallel_for(count, grain, [&](int64_t begin, int64_t end) {
        EXPECT(end - begin >= grain || end == count);
        for (int64_t item = begin; item < end; ++item) ++visits[item];
      });
      EXPECT(std::ranges::count(visits, 1) == count);
    }
  }
}

// Hangs unless all the threads work at once.
void uses_every_thread() {
  std::latch all(thread_count());
  parallel_for(thread_count(), 1, [&](int64_t, int64_t) { all.arrive_and_wait(); });
}

void runs_small_loops_on_the_caller() {
  const auto caller = std::this_thread::get_id();
  parallel_for(64, 64, [&](int64_t, int64_t) { EXPECT(std::this_thread::get_id() == caller); });
}

void passes_exceptions_on() {
  bool caught = false;
  try {
    parallel_for(100, 1, [](int64_t, int64_t) { throw std::range_error("from a range"); });
  } catch (const std::range_error&) {
    caught = true;
  }
  EXPECT(caught);
}

void survives_forks_among_busy_callers() {
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([](std::stop_token stop) {
      while (!stop.stop_requested()) parallel_for(3, 1, [](int64_t, int64_t) { covers_each_item_once(); });
    });
  }
  for (int round = 0; round < 10; ++round) {
    if (fork() == 0) {
      uses_every_thread();
      std::exit(0);
    }
    int status = -1;
    wait(&status);
    EXPECT(status == 0);
  }
}

int main() {
  covers_each_item_once();
  uses_every_thread();
  runs_small_loops_on_the_caller();
  passes_exceptions_on();
  survives_forks_among_busy_callers();
  std::printf("%d", thread_count());
}
