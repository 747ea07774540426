// A CTA's part of the sort: the rows of one run of the choices.
//
// A row is its expert's first, plus the count of that expert's earlier choices. Atomics only count, so the
// order never depends on timing.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/common/launch.cuh"
#include "kernels/moe/sort.h"

namespace kernrt::moe {

// A thread stands for one expert, and in each round for one choice.
inline constexpr int kSortThreads = kSortRound, kSortWarps = kSortThreads / kWarpSize;

// Calls `body(number, expert)` for this thread's share of the choices [first, end) that have an expert.
template <class Body>
__device__ __forceinline__ void for_each_choice(const SortParams& params, int32_t first, int32_t end,
                                                const Body& body) {
  constexpr int kLoadsInFlight = 4;
  auto visit = [&]<class Id>(const Id* ids) {
#pragma unroll 1
    for (int32_t own = first + threadIdx.x; own < end; own += kLoadsInFlight * kSortThreads) {
      Id loaded[kLoadsInFlight];
#pragma unroll
      for (int at = 0; at < kLoadsInFlight; ++at) {
        const int32_t number = own + at * kSortThreads;
        loaded[at] = number < end ? ids[params.id_offset(number)] : kSkipped;
      }
#pragma unroll
      for (int at = 0; at < kLoadsInFlight; ++at) {
        const int32_t expert = params.choices.local_expert(int64_t{loaded[at]});
        if (expert >= 0) body(own + at * kSortThreads, expert);
      }
    }
  };
  const IndexArray& ids = params.choices.ids;
  ids.wide ? visit(static_cast<const int64_t*>(ids.data)) : visit(static_cast<const int32_t*>(ids.data));
}

// All threads of the CTA make the same calls, in the order in which they are declared.
class RunSorter {
 public:
  using Scan = cub::BlockScan<int32_t, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Storage {
    uint4 warp_counts[kMaxExperts];                    // a byte for each warp, of this round
    int32_t before[kMaxExperts], others[kMaxExperts];  // the choices before the run, and all the rest
    int32_t next_rows[kMaxExperts];
    Scan::TempStorage scan;
  };
  static_assert(sizeof(uint4) == kSortWarps);

  // It touches no global memory, so it can precede the wait for the predecessor.
  __device__ __forceinline__ RunSorter(const SortParams& params, Storage& storage, int32_t first, int32_t end)
      : params_(params), storage_(storage), first_(first), end_(end) {
    storage_.warp_counts[threadIdx.x] = {};
    storage_.before[threadIdx.x] = storage_.others[threadIdx.x] = 0;
    __syncthreads();
  }

  // Counts from the ids themselves.
  __device__ __forceinline__ void recount() {
    for_each_choice(params_, 0, params_.count(), [&](int32_t number, int32_t expert) {
      atomicAdd((number < first_ ? storage_.before : storage_.others) + expert, 1);
    });
  }

  // Or from the counts of all chunks, where the run is chunk `own`.
  __device__ __forceinline__ void add_up(int32_t chunks, int32_t own) {
    const uint32_t experts = params_.choices.local_experts;
    const int32_t expert = threadIdx.x % experts, team = threadIdx.x / experts,
                  teams = kSortThreads / experts;
    if (team >= teams) return;
    constexpr int kLoadsInFlight = 16;
    int32_t before = 0, others = 0;
#pragma unroll 1
    for (int32_t first = team; first < chunks; first += kLoadsInFlight * teams) {
#pragma unroll
      for (int at = 0; at < kLoadsInFlight; ++at) {
        const int32_t chunk = first + at * teams;
        const int32_t count = chunk < chunks ? params_.chunk_counts[chunk * experts + expert] : 0;
        before += chunk < own ? count : 0;
        others += chunk < own ? 0 : count;
      }
    }
    atomicAdd(storage_.before + expert, before);
    atomicAdd(storage_.others + expert, others);
  }

  // The expert of this thread's choice in the round that begins at `round`.
  __device__ __forceinline__ int32_t own_expert(int32_t round) const {
    const int32_t number = round + threadIdx.x;
    return number < end_ ? params_.expert_of(number) : kSkipped;
  }

  // Finds where the experts' rows begin, which the first CTA writes. Returns where the last one's end.
  __device__ __forceinline__ int32_t lay_out() {
    __syncthreads();
    const int32_t expert = threadIdx.x, before = storage_.before[expert];
    const int32_t count = before + storage_.others[expert];
    int32_t start, used;
    Scan(storage_.scan).ExclusiveSum(params_.padded(count), start, used);
    storage_.next_rows[expert] = start + before;
    padding_ = start + count;
    if (blockIdx.x == 0 && expert < params_.choices.local_experts) {
      if (expert == 0) params_.indptr[0] = 0;
      params_.indptr[expert + 1] = start + params_.padded(count);
    }
    return used;
  }

  // Records the row of this thread's choice in a round, and returns it. `expert` is own_expert(round).
  __device__ __forceinline__ int32_t place(int32_t round, int32_t expert) {
    if (round > first_) {
      __syncthreads();
      storage_.next_rows[threadIdx.x] += count_in_warps(threadIdx.x, kSortWarps);
      storage_.warp_counts[threadIdx.x] = {};
      __syncthreads();
    }
    const int warp = threadIdx.x / kWarpSize;
    const uint32_t peers = __match_any_sync(kAllLanes, expert);
    const int rank = __popc(peers & ((1u << lane_id()) - 1));
    if (expert >= 0 && rank == 0)
      reinterpret_cast<uint8_t*>(&storage_.warp_counts[expert])[warp] = __popc(peers);
    __syncthreads();
    const int32_t row =
        expert < 0 ? expert : storage_.next_rows[expert] + count_in_warps(expert, warp) + rank;
    if (const int32_t number = round + threadIdx.x; number < end_) params_.record(number, expert, row);
    return row;
  }

  // After lay_out(): the first row after the choices of the expert that this thread stands for.
  __device__ __forceinline__ int32_t padding() const { return padding_; }

 private:
  // An expert's choices in the first `warps` of this round.
  __device__ __forceinline__ int32_t count_in_warps(int32_t expert, int warps) const {
    const uint4 counts = storage_.warp_counts[expert];
    const uint32_t words[] = {counts.x, counts.y, counts.z, counts.w};
    uint32_t sum = 0;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int bytes = clamped(warps - 4 * word, 0, 4);
      sum = __dp4a(words[word], static_cast<uint32_t>(uint64_t{0x01010101} >> 8 * (4 - bytes)), sum);
    }
    return sum;
  }

  const SortParams& params_;
  Storage& storage_;
  const int32_t first_, end_;
  int32_t padding_ = 0;
};

}  // namespace kernrt::moe
