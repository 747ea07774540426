// What users' libraries call in libkernrt.so. They outlive the release that built them, so these never
// change.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

const char* kernrt_last_error();
void kernrt_set_last_error(const char* message);

// Returns 0 to go on, or else ranges that have not begun are dropped. It must not throw.
using KernrtRangeFunction = int (*)(void* context, int64_t begin, int64_t end);
// parallel_for on the process's one pool. Returns a KernrtStatus, which tells of the pool's own failures.
int kernrt_parallel_for(int64_t count, int64_t grain, KernrtRangeFunction function, void* context);
}
#pragma GCC visibility pop
