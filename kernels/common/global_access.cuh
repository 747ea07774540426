// Reads of global memory that say how the caches should treat them.
#pragma once

#include <cstdint>

namespace kernrt {

// 16 bytes that nothing will read again, so they displace nothing that will be.
__device__ __forceinline__ void load_once(uint32_t (&words)[4], const void* source) {
  asm volatile("ld.global.cs.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(source)
               : "memory");
}

// Into L2, from sm_90. The address and the size are multiples of 16.
__device__ __forceinline__ void prefetch_bytes(const void* address, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

}  // namespace kernrt
