// Copies from global to shared memory that pass through no register, and hints to the caches.
#pragma once

#include <cstdint>

namespace kernrt {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ __forceinline__ T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// How L2 treats the lines that a copy brings in.
struct CachePolicy {
  uint64_t bits;

  // For data that is read once, so that it displaces nothing that will be read again.
  __device__ static CachePolicy streaming() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy.bits));
    return policy;
  }
};

// Copies 16 bytes if `wanted`. If not, it writes zeros and does not read `source`.
__device__ __forceinline__ void copy_async(uint32_t target, const void* source, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(wanted ? 16 : 0)
               : "memory");
}

// ptxas 13.0 makes an illegal instruction of this if it can split a warp-uniform term off `target`. CI looks
// for one.
__device__ __forceinline__ void copy_async(uint32_t target, const void* source, bool wanted,
                                           CachePolicy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(target),
               "l"(source), "r"(wanted ? 16 : 0), "l"(policy.bits)
               : "memory");
}

__device__ __forceinline__ void copy_8_bytes_async(uint32_t target, const void* source, bool wanted) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;" ::"r"(target), "l"(source),
               "r"(wanted ? 8 : 0)
               : "memory");
}

__device__ __forceinline__ void copy_4_bytes_async(uint32_t target, const void* source, bool wanted) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(target), "l"(source),
               "r"(wanted ? 4 : 0)
               : "memory");
}

// Closes a group of this thread's copies. A group may be empty.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's groups are unfinished. Other threads then need a barrier.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// All its loads start at once, and it sees no stale line even before wait_for_predecessor().
template <class Record>
__device__ Record load_from_l2(const Record* source) {
  int4 words[sizeof(Record) / sizeof(int4)];
#pragma unroll
  for (size_t i = 0; i < sizeof(Record) / sizeof(int4); ++i)
    words[i] = __ldcg(reinterpret_cast<const int4*>(source) + i);
  Record record;
  memcpy(&record, words, sizeof record);
  return record;
}

inline constexpr int kPrefetchBytes = 64;

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace kernrt
