// The threads that filter one row together: a CTA, or the CTAs of a cluster. All call each function here.
#pragma once

#include "kernels/common/cluster.cuh"
#include "kernels/sampling/filters.h"
#include "kernels/sampling/slices.cuh"

namespace kernrt::sampling {

inline constexpr int kListTokens = 4096, kMostSorted = 256;

struct TeamStorage {
  alignas(16) uint32_t bins[kBins + kWarpSize];  // the last are for what lies outside a window
  Rank list[kListTokens];
  union {
    int32_t blocks[kListTokens];
    struct {
      Rank ranks[kMostSorted];
      float weights[kMostSorted];
    } sorted;
  };
  uint32_t listed_tokens, listed_blocks;
  uint32_t warp_sums[kFilterWarps];
  alignas(16) uint32_t partial_sums[kFilterWarps][4];
  Crossing crossing;
  Rank proposals[kProposals];
  float tie_masses[kProposals];  // of its equals of lower id in its slice
  Cutoff cutoff;
};

// A row's CTAs lie along x.
inline LaunchShape team_shape(int32_t rows, int cluster) {
  LaunchShape shape = launch_shape(tile_rows(rows, kFilterThreads, 1, cluster), sizeof(TeamStorage));
  shape.cluster = cluster;
  return shape;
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

  // Calls `body(slice, block)` in whole warps, for the slices that reach `floor`. A warp has the same slices
  // in every pass, so one that goes back finds the first of them in L1.
  template <bool kGoesBack = false, class Body>
  __device__ __forceinline__ void for_each_slice(const Row& row, float floor, Body body) const {
    const int slices = row.shape.slices(), step = kGoesBack ? -warps() : warps();
    auto exists = [&](int slice) { return slice >= 0 && slice < slices; };
    int slice = first_slice();
    if (kGoesBack) slice += greater(slices - 1 - slice, 0) & -warps();
#pragma unroll 1
    for (; exists(slice); slice += step) {
      if (exists(slice + step) && row.summaries[slice + step].top >= floor)
        row.values.prefetch_slice(slice + step);
      if (row.summaries[slice].top < floor) continue;
      float block[kBlockTokens];
      row.values.load(token_of(slice, lane_id(), 0), block);
      body(slice, block);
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

  // `fill()` adds to this CTA's bins.
  template <class Fill>
  __device__ __forceinline__ Crossing tally(uint32_t target, Fill fill) const {
    static_assert(kOwnBins == 4);
    auto own_bins = [](TeamStorage& of) -> uint4& { return reinterpret_cast<uint4*>(of.bins)[threadIdx.x]; };
    own_bins(storage()) = {};
    __syncthreads();
    fill();
    sync();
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

  __device__ TeamStorage& of_cta(int cta) const { return ctas_ > 1 ? *in_cta(&storage(), cta) : storage(); }
  __device__ void sync() const { ctas_ > 1 ? sync_cluster() : __syncthreads(); }

  int ctas_;
};

}  // namespace kernrt::sampling
