// The threads that filter one row together: a CTA, or the CTAs of a cluster. All call each function here.
#pragma once

#include "kernels/common/cluster.cuh"
#include "kernels/sampling/filters.h"
#include "kernels/sampling/slices.cuh"

namespace kernrt::sampling {

inline constexpr int kListTokens = 4096, kMostSorted = 256;

struct FewTokens {
  Rank ranks[kMostSorted];
  uint32_t masses[kMostSorted];
};

// The sum of `term(at)` over a list of at most kMostSorted, for one entry of it. Several lanes share an
// entry.
class EntrySum {
 public:
  __device__ explicit EntrySum(int count)
      : count_(count),
        lane_bits_(count <= kFilterThreads / 8   ? 3
                   : count <= kFilterThreads / 4 ? 2
                                                 : 1) {}

  // May lie beyond the list.
  __device__ int entry() const { return threadIdx.x >> lane_bits_; }
  __device__ bool leads() const { return entry() < count_ && part() == 0; }

  template <class Term>
  __device__ __forceinline__ uint32_t of(Term term) const {
    uint32_t sum = 0;
#pragma unroll 4
    for (int at = part(); at < count_; at += 1 << lane_bits_) sum += term(at);
#pragma unroll
    for (int bit = 0; bit < 3; ++bit) {
      const uint32_t other = __shfl_xor_sync(kAllLanes, sum, 1 << bit);
      if (bit < lane_bits_) sum += other;
    }
    return sum;
  }

 private:
  __device__ int part() const { return threadIdx.x - (entry() << lane_bits_); }

  int count_, lane_bits_;
};

struct TeamStorage {
  alignas(16) uint32_t bins[kBins + kWarpSize];  // the last are for what lies outside a window
  Rank list[kListTokens];
  union {
    int32_t blocks[kListTokens];
    struct {
      Rank ranks[kMostSorted];
      float weights[kMostSorted];
    } sorted;
    struct {
      FewTokens own, all;
    } few;
  };
  uint32_t listed_tokens, listed_blocks, few_tokens;
  uint32_t warp_sums[kFilterWarps];
  alignas(16) uint32_t partial_sums[kFilterWarps][4];
  Crossing crossing;
  Rank proposals[kProposals];
  float tie_masses[kProposals];  // of its equals of lower id in its slice
  Cutoff cutoff;
};

// After the storage may follow a stash: the first slices of each warp, in fp32. L1 would lose them at each
// barrier of a cluster.
inline constexpr int kStashBytes = kFilterWarps * kSliceTokens * sizeof(float);

inline int most_stashed_slices(const Gpu& gpu) {
  return (gpu.shared_bytes_per_sm - 1024 - static_cast<int>(sizeof(TeamStorage))) / kStashBytes;
}

// A row's CTAs lie along x.
inline LaunchShape team_shape(int32_t rows, int cluster, int stashed_slices = 0) {
  LaunchShape shape = launch_shape(tile_rows(rows, kFilterThreads, 1, cluster),
                                   sizeof(TeamStorage) + stashed_slices * kStashBytes);
  shape.cluster = cluster;
  return shape;
}

// Also shows each CTA's writes to global memory to the others.
__device__ __forceinline__ void sync_cluster_and_global_memory() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
#endif
}

class Team {
 public:
  __device__ explicit Team(bool spans_cluster) : ctas_(spans_cluster ? gridDim.x : 1) {}

  __device__ static TeamStorage& storage() {
    extern __shared__ __align__(16) char shared[];
    return *reinterpret_cast<TeamStorage*>(shared);
  }

  __device__ int first_slice() const { return (ctas_ > 1 ? blockIdx.x * kFilterWarps : 0) + warp_id(); }
  __device__ int warps() const { return ctas_ * kFilterWarps; }

  // A first pass, in place of launch_summarise. It fills the stash.
  __device__ __forceinline__ void summarise(const Input& input, int32_t index, const Row& row) const {
    const Distribution& distribution = row.distribution;
#pragma unroll 1
    for (int slice = first_slice(), turn = 0; slice < row.shape.slices(); slice += warps(), ++turn) {
      float block[kBlockTokens];
      row.values.load(token_of(slice, lane_id(), 0), block);
      if (slice + warps() < row.shape.slices()) row.values.prefetch_slice(slice + warps());
      if (turn < row.stashed_slices) {
#pragma unroll
        for (int at = 0; at < kBlockTokens; at += kRunTokens)
          reinterpret_cast<float4&>(stashed(turn, at)) = {block[at], block[at + 1], block[at + 2],
                                                          block[at + 3]};
      }
      summarise_slice<false>(input, input.first_slice(index, index), slice, block,
                             distribution.options.temperature, distribution.weigher);
    }
    ctas_ > 1 ? sync_cluster_and_global_memory() : __syncthreads();
  }

  // Calls `body(slice, block, reread)` in whole warps, for the slices that reach `floor` at least.
  // `reread(at)` is `block[at]` for a run-time index, which registers do not have. In each turn every warp
  // takes a slice, below `end`.
  template <class Body>
  __device__ __forceinline__ void for_each_slice(const Row& row, float floor, Body body, int first_turn = 0,
                                                 int end = INT32_MAX) const {
    auto is_wanted = [&](int slice) {
      return slice < row.shape.slices() && row.summaries[slice].top >= floor;
    };
#pragma unroll 1
    for (int turn = first_turn, slice = first_slice() + turn * warps();
         slice < lesser(end, row.shape.slices()); slice += warps(), ++turn) {
      if (turn + 1 >= row.stashed_slices && is_wanted(slice + warps()))
        row.values.prefetch_slice(slice + warps());
      const bool is_stashed = turn < row.stashed_slices;
      float block[kBlockTokens];
      if (is_stashed) {
#pragma unroll
        for (int at = 0; at < kBlockTokens; at += kRunTokens) {
          const float4 run = reinterpret_cast<const float4&>(stashed(turn, at));
          block[at] = run.x, block[at + 1] = run.y, block[at + 2] = run.z, block[at + 3] = run.w;
        }
      } else {
        if (!is_wanted(slice)) continue;
        row.values.load(token_of(slice, lane_id(), 0), block);
      }
      body(slice, block, [&](int at) {
        return is_stashed ? stashed(turn, at) : row.values[token_of(slice, lane_id(), at)];
      });
    }
  }

  template <int kCount>
  __device__ __forceinline__ void add_up(uint32_t (&sums)[kCount]) const {
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      const uint32_t sum = __reduce_add_sync(kAllLanes, sums[at]);
      if (lane_id() == 0) storage().partial_sums[threadIdx.x / kWarpSize][at] = sum;
      sums[at] = 0;
    }
    sync();
#pragma unroll 4
    for (int warp = lane_id(); warp < ctas_ * kFilterWarps; warp += kWarpSize) {
      const uint4 words =
          *reinterpret_cast<const uint4*>(of_cta(warp / kFilterWarps).partial_sums[warp % kFilterWarps]);
      const uint32_t partial[] = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int at = 0; at < kCount; ++at) sums[at] += partial[at];
    }
#pragma unroll
    for (uint32_t& sum : sums) sum = __reduce_add_sync(kAllLanes, sum);
    sync_after_reads();
  }

  // For threads that have used all they read from memory which another may then overwrite.
  __device__ void sync_after_reads() const { ctas_ > 1 ? sync_cluster_after_reads() : __syncthreads(); }

  __device__ static void note_token(Rank rank, uint32_t mass) {
    const uint32_t at = atomicAdd(&storage().few_tokens, 1u);
    if (at >= kMostSorted) return;
    storage().few.own.ranks[at] = rank;
    storage().few.own.masses[at] = mass;
  }

  // `fill()` adds to this CTA's bins. If it also notes the tokens, they must reach the target.
  template <class Fill>
  __device__ __forceinline__ Crossing tally(uint32_t target, bool notes_tokens, Fill fill) const {
    static_assert(kOwnBins == 4);
    auto own_bins = [](TeamStorage& of) -> uint4& { return reinterpret_cast<uint4*>(of.bins)[threadIdx.x]; };
    own_bins(storage()) = {};
    if (threadIdx.x == 0) storage().few_tokens = 0;
    __syncthreads();
    fill();
    sync();
    if (Crossing crossing; notes_tokens && find_token(target, crossing)) return crossing;
    uint32_t bins[4] = {};
#pragma unroll 4
    for (int cta = 0; cta < ctas_; ++cta) {
      const uint4 words = own_bins(of_cta(cta));
      bins[0] += words.x, bins[1] += words.y, bins[2] += words.z, bins[3] += words.w;
    }
    const Crossing crossing = find_crossing(bins, target);
    if (ctas_ > 1) sync_cluster_after_reads();
    return crossing;
  }

 private:
  static constexpr int kOwnBins = kBins / kFilterThreads;

  // If the noted tokens are few, each CTA takes them all, and compares each with each.
  __device__ __forceinline__ bool find_token(uint32_t target, Crossing& crossing) const {
    const uint32_t own_count = lane_id() < ctas_ ? of_cta(lane_id()).few_tokens : 0;
    const uint32_t count = __reduce_add_sync(kAllLanes, own_count);
    if (count > kMostSorted) return false;
    FewTokens& all = storage().few.all;
    uint32_t cta = 0, at = threadIdx.x;
    for (int other = 0; other < ctas_ - 1; ++other) {
      const uint32_t passed = __shfl_sync(kAllLanes, own_count, other);
      if (cta == other && at >= passed) ++cta, at -= passed;
    }
    if (threadIdx.x < count) {
      const FewTokens& noted = of_cta(cta).few.own;
      const Rank rank = noted.ranks[at];
      all.masses[threadIdx.x] = noted.masses[at];
      all.ranks[threadIdx.x] = rank;
    }
    __syncthreads();
    const EntrySum sum(count);
    const int entry = lesser<int>(sum.entry(), count - 1);
    const Rank rank = all.ranks[entry];
    const uint32_t before =
        sum.of([&](int other) { return all.ranks[other] > rank ? all.masses[other] : 0; });
    const uint32_t through = before + all.masses[entry];
    if (sum.leads() && before < target && target <= through)
      storage().crossing = {.through = through, .rank = rank};
    __syncthreads();
    crossing = storage().crossing;
    if (ctas_ > 1) sync_cluster_after_reads();
    return true;
  }

  // Within a CTA, whose threads have neighbouring bins.
  __device__ __forceinline__ static Crossing find_crossing(const uint32_t (&bins)[kOwnBins],
                                                           uint32_t target) {
    const int warp = threadIdx.x / kWarpSize;
    uint32_t own = 0;
#pragma unroll
    for (uint32_t bin : bins) own += bin;
    const uint32_t through = sum_through_lane(own);
    if (lane_id() == kWarpSize - 1) storage().warp_sums[warp] = through;
    __syncthreads();
    const uint32_t warp_sum = lane_id() < kFilterWarps ? storage().warp_sums[lane_id()] : 0;
    const uint32_t total = __reduce_add_sync(kAllLanes, warp_sum);
    uint32_t before = __reduce_add_sync(kAllLanes, lane_id() < warp ? warp_sum : 0) + through - own;
#pragma unroll
    for (uint32_t at = 0; at < kOwnBins; before += bins[at++]) {
      if (before < target && target <= before + bins[at])
        storage().crossing = {threadIdx.x * kOwnBins + at, before, before + bins[at]};
    }
    __syncthreads();
    return target <= total ? storage().crossing : Crossing{kBins, total, total};
  }

  __device__ static float& stashed(int turn, int at) {
    return reinterpret_cast<float*>(
        &storage() + 1)[token_of(turn * kFilterWarps + threadIdx.x / kWarpSize, lane_id(), at)];
  }

  __device__ TeamStorage& of_cta(int cta) const { return ctas_ > 1 ? *in_cta(&storage(), cta) : storage(); }
  __device__ void sync() const { ctas_ > 1 ? sync_cluster() : __syncthreads(); }

  int ctas_;
};

}  // namespace kernrt::sampling
