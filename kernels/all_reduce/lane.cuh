// One CTA's exchanges with the same CTA of every other rank. See protocol.h.
//
// A barrier orders all threads' stores before the flags, which are released and acquired at the system's
// scope. A second one orders the flags before all threads' loads.
#pragma once

#include <cuda/atomic>
#include <cuda/ptx>

#include "kernels/all_reduce/gpu_board.cuh"

namespace kernrt::all_reduce {

// All threads of the CTA make the same calls.
class Lane {
 public:
  __device__ Lane(const Peers& peers, uint32_t signature)
      : peers_(peers),
        signature_(signature),
        exchange_(own().exchanges[blockIdx.x]),
        failure_(shared(own().failure).load(cuda::memory_order_relaxed)) {}

  // Where to write what a rank gets in the next exchange, and what one has sent in the last.
  __device__ uint4* outgoing(int to) const { return slot(to, exchange_ + 1, peers_.rank); }
  __device__ const uint4* incoming(int from) const { return slot(peers_.rank, exchange_, from); }

  // False after a failure, here or anywhere.
  __device__ bool exchange() {
    ++exchange_;
    if (!__syncthreads_or(failure_) && threadIdx.x < peers_.ranks) meet(threadIdx.x);
    if (failure_) shared(*peers_.report).store(failure_, cuda::memory_order_relaxed);
    return !__syncthreads_or(failure_);
  }

  // After at least one exchange.
  __device__ void end() const {
    if (threadIdx.x == 0) own().exchanges[blockIdx.x] = exchange_;
  }

 private:
  template <class Word>
  __device__ static cuda::atomic_ref<Word, cuda::thread_scope_system> shared(Word& word) {
    return cuda::atomic_ref<Word, cuda::thread_scope_system>(word);
  }

  __device__ BoardHeader& own() const { return *peers_.boards[peers_.rank]; }

  __device__ uint4* slot(int owner, uint32_t exchange, int sender) const {
    const uint32_t index = (2 * blockIdx.x + exchange % 2) * peers_.ranks + sender;
    return reinterpret_cast<uint4*>(peers_.boards[owner] + 1) + index * kSlotPacks;
  }

  __device__ auto flag(int owner, int sender) const {
    return shared(peers_.boards[owner]->flags[blockIdx.x].by_turn[exchange_ % 2][sender]);
  }

  __device__ void meet(int peer) {
    constexpr int kPollsInRound = 64;  // between looks at the clock and at the other ranks' failures
    const uint64_t expected = flag_of(exchange_, signature_);
    flag(peer, peers_.rank).store(expected, cuda::memory_order_release);
    const uint64_t start = cuda::ptx::get_sreg_globaltimer();
    for (bool is_late = false;;) {
#pragma unroll 1
      for (int poll = 0; poll < kPollsInRound; ++poll) {
        const uint64_t seen = flag(peers_.rank, peer).load(cuda::memory_order_acquire);
        if (seen == expected) return;
        if (exchange_of(seen) == exchange_) return fail_all(Cause::kDisagrees, peer);
      }
      if ((failure_ = shared(own().failure).load(cuda::memory_order_relaxed))) return;
      // A round later, or a rank that was itself suspended would blame one that has long arrived.
      if (is_late) return fail_all(Cause::kAbsent, peer);
      is_late = static_cast<int64_t>(cuda::ptx::get_sreg_globaltimer() - start) > peers_.timeout_ns;
    }
  }

  // Plain stores, since PCIe may have no atomics. Any of several failures will do.
  __device__ void fail_all(Cause cause, int culprit) {
    failure_ = failure_of(cause, culprit, peers_.rank);
#pragma unroll 1
    for (int peer = 0; peer < peers_.ranks; ++peer)
      shared(peers_.boards[peer]->failure).store(failure_, cuda::memory_order_relaxed);
  }

  const Peers& peers_;
  const uint32_t signature_;
  uint32_t exchange_;
  Failure failure_;
};

}  // namespace kernrt::all_reduce
