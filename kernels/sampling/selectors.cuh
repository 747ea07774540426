// The GPU's selectors (see filters.h), and the choice between them. All give the same answers.
//
// The blocks' maxima tell which blocks hold tokens above a floor. Where those tokens are few, every CTA of
// the cluster gathers them all and goes on alone. Otherwise the CTAs share passes over the row.
#pragma once

#include "kernels/sampling/team.cuh"

namespace kernrt::sampling {

// The count goes on beyond the list's end.
template <class T>
__device__ __forceinline__ void append(T (&list)[kListTokens], uint32_t& count, T entry) {
  const uint32_t at = atomicAdd(&count, 1u);
  if (at < kListTokens) list[at] = entry;
}

// So few tokens that each has a thread, in their order.
class SortedSelector {
 public:
  static constexpr int kMostTokens = 256;

  __device__ SortedSelector(const Distribution& row, int count) : row_(row), count_(count) {
    TeamStorage& storage = Team::storage();
    if (threadIdx.x < count) {
      const Rank listed = storage.list[threadIdx.x];
      int ahead = 0;
#pragma unroll 8
      for (int at = 0; at < count; ++at) ahead += storage.list[at] > listed;
      storage.sorted[ahead] = listed;
    }
    __syncthreads();
    own_ = threadIdx.x < count ? storage.sorted[threadIdx.x] : 0;
  }

  __device__ __forceinline__ Prefix shortest_prefix(Rank last, float scale, uint32_t target) const {
    const Rank* sorted = Team::storage().sorted;
    if (scale == kByCount && target <= count_ && sorted[target - 1] >= last)
      return {sorted[target - 1], target};
    const Crossing crossing = Team::find_crossing({own_mass(last, scale)}, target);
    return {crossing.bin == kBins ? last : sorted[crossing.bin], crossing.through};
  }

  __device__ __forceinline__ uint32_t mass_of(Rank last, float scale) const {
    uint32_t mass[] = {own_mass(last, scale)};
    Team(false).add_up(mass);
    return mass[0];
  }

  template <class Body>
  __device__ __forceinline__ void for_each(Rank last, Body body) const {
    if (own_ >= last) body(own_);
  }

 private:
  __device__ uint32_t own_mass(Rank last, float scale) const {
    return own_ >= last ? measure(row_, row_.ranking.value_of(own_), scale) : 0;
  }

  const Distribution& row_;
  uint32_t count_;
  Rank own_;
};

// By histograms, of the listed tokens or else of the row's. In the second case a selection lists the tokens
// of its second pass, so that later ones need not read the row.
class RadixSelector {
 public:
  __device__ RadixSelector(const Row& row, bool listed) : row_(row), listed_(listed), team_(!listed) {}

  __device__ __forceinline__ Prefix shortest_prefix(Rank last, float scale, uint32_t target) const {
    TeamStorage& storage = Team::storage();
    const Distribution& row = row_.distribution;
    bool listed = listed_;
    return narrow_down(last, row.first_rank(), target, scale == kByCount,
                       [&](const Window& window, uint32_t rest, int pass) {
                         const bool lists = !listed && pass > 0;
                         if (lists && threadIdx.x == 0) storage.listed_tokens = 0;
                         bool fits = false;
                         const Crossing crossing = team_.tally(rest, [&] {
                           for_each_within(listed, window.last, window.first, [&](Rank rank, float value) {
                             atomicAdd(&storage.bins[window.bin_of(rank)], measure(row, value, scale));
                             if (lists) append(storage.list, storage.listed_tokens, rank);
                           });
                           if (!lists) return;
                           __syncthreads();
                           fits = storage.listed_tokens <= kListTokens;
                         });
                         listed |= fits;
                         return crossing;
                       });
  }

  __device__ __forceinline__ uint32_t mass_of(Rank last, float scale) const {
    uint32_t mass[1] = {};
    for_each_within(listed_, last, row_.distribution.first_rank(),
                    [&](Rank, float value) { mass[0] += measure(row_.distribution, value, scale); });
    team_.add_up(mass);
    return mass[0];
  }

  template <class Body>
  __device__ __forceinline__ void for_each(Rank last, Body body) const {
    for_each_within(listed_, last, row_.distribution.first_rank(), [&](Rank rank, float) { body(rank); });
  }

 private:
  template <class Body>
  __device__ __forceinline__ void for_each_within(bool listed, Rank last, Rank first, Body body) const {
    const Ranking& ranking = row_.distribution.ranking;
    if (listed) {
      const TeamStorage& storage = Team::storage();
      for (uint32_t at = threadIdx.x; at < storage.listed_tokens; at += kFilterThreads) {
        const Rank rank = storage.list[at];
        if (rank >= last && rank <= first) body(rank, ranking.value_of(rank));
      }
      return;
    }
    const float low = ranking.value_of(last), high = ranking.value_of(first);
    team_.for_each_slice(row_, low, [&](int slice, const float (&block)[kBlockTokens]) {
      uint32_t hits = 0;
#pragma unroll
      for (int at = 0; at < kBlockTokens; ++at) hits |= block[at] >= low && block[at] <= high ? 1u << at : 0;
      auto visit = [&](int at, float value) {
        const Rank rank = ranking.of(value, token_of(slice, lane_id(), at));
        if (rank >= last && rank <= first) body(rank, value);
      };
      // Where hits are few, a lane visits only its own. It reads them again, since registers have no index.
      constexpr int kSparse = 3;
      if (__reduce_max_sync(kAllLanes, __popc(hits)) <= kSparse) {
        for (; hits != 0; hits &= hits - 1)
          visit(__ffs(hits) - 1, row_.values[token_of(slice, lane_id(), __ffs(hits) - 1)]);
        return;
      }
#pragma unroll
      for (int at = 0; at < kBlockTokens; ++at) {
        if (hits & 1u << at) visit(at, block[at]);
      }
    });
  }

  const Row& row_;
  bool listed_;
  Team team_;
};

// The maxima of a row's blocks.
class BlockTops {
 public:
  __device__ BlockTops(const Input& input, int32_t row, int32_t source)
      : tops_(input.block_tops + input.first_slice(row, source) * kSliceBlocks),
        count_(input.shape.slices() * kSliceBlocks) {}

  // So that they arrive with the summaries.
  __device__ void prefetch() const {
    if (const int at = threadIdx.x * 8; at < count_)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(tops_ + at));
  }

  // A value that at least `k` tokens reach, and seldom many more.
  __device__ __forceinline__ float floor_of_top(const Row& row, uint32_t k) const {
    // With as many whole slices as that, the least of their maxima is a first floor.
    const uint32_t slices = row.shape.slices() - 1;
    uint32_t least = UINT32_MAX;
    for (uint32_t at = lane_id(); at < slices && k <= slices; at += kWarpSize)
      least = lesser(least, key_of(row.summaries[at].top));
    least = greater(k <= slices ? __reduce_min_sync(kAllLanes, least) : 0, key_of(-FLT_MAX));
    const Prefix prefix = narrow_down(least, key_of(row.distribution.total.top), k, 8 + k / 4,
                                      [&](const Window& window, uint32_t rest, int) {
                                        return Team(false).tally(rest, [&] {
                                          for_each([&](int, float top) {
                                            const uint32_t key = key_of(top);
                                            if (key >= window.last && key <= window.first)
                                              atomicAdd(&Team::storage().bins[window.bin_of(key)], 1u);
                                          });
                                        });
                                      });
    return value_with(static_cast<uint32_t>(prefix.last));
  }

  // Lists the tokens from `floor` up. False if they, or their blocks, are too many.
  __device__ __forceinline__ bool gather(const Row& row, Rank floor, uint32_t most_blocks) const {
    constexpr int kRuns = kBlockTokens / kRunTokens;
    TeamStorage& storage = Team::storage();
    const Ranking& ranking = row.distribution.ranking;
    const float least = ranking.value_of(floor);
    if (threadIdx.x == 0) storage.listed_blocks = storage.listed_tokens = 0;
    __syncthreads();
    for_each([&](int block, float top) {
      if (top >= least) append(storage.blocks, storage.listed_blocks, block);
    });
    __syncthreads();
    const uint32_t blocks = storage.listed_blocks;
    if (blocks > most_blocks) return false;
    for (uint32_t item = threadIdx.x; item < blocks * kRuns; item += kFilterThreads) {
      const int32_t block = storage.blocks[item / kRuns];
      const int32_t first = token_of(block / kSliceBlocks, block % kSliceBlocks, item % kRuns * kRunTokens);
      float run[kRunTokens];
      row.values.load(first, run);
#pragma unroll
      for (int at = 0; at < kRunTokens; ++at) {
        if (run[at] >= least) append(storage.list, storage.listed_tokens, ranking.of(run[at], first + at));
      }
    }
    __syncthreads();
    return storage.listed_tokens <= kListTokens;
  }

 private:
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) const {
    constexpr int kAtOnce = 8;
    for (int first = threadIdx.x * kAtOnce; first < count_; first += kFilterThreads * kAtOnce) {
      const float4 low = *reinterpret_cast<const float4*>(tops_ + first),
                   high = *reinterpret_cast<const float4*>(tops_ + first + 4);
      const float tops[kAtOnce] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int at = 0; at < kAtOnce; ++at) body(first + at, tops[at]);
    }
  }

  const float* tops_;
  int32_t count_;
};

// Calls `body(selector, floor)` for a row that is not empty. No token under `least` stays.
template <class Body>
__device__ __forceinline__ void with_selector(const Row& row, const BlockTops& tops, Rank least, Body body) {
  // Gathering that fails is wasted, and without a top-k the floor is far under most cutoffs.
  constexpr uint32_t kBlocksWithoutTopK = 512;
  const Distribution& distribution = row.distribution;
  const int32_t k = distribution.options.top_k;
  const Rank floor = greater(
      least, floor_of(distribution, row.shape.vocabulary, k > 0 ? tops.floor_of_top(row, k) : -INFINITY));
  const bool listed = tops.gather(row, floor, k > 0 ? kListTokens : kBlocksWithoutTopK);
  if (listed && Team::storage().listed_tokens <= SortedSelector::kMostTokens) {
    SortedSelector selector(distribution, Team::storage().listed_tokens);
    body(selector, floor);
  } else {
    RadixSelector selector(row, listed);
    body(selector, floor);
  }
}

}  // namespace kernrt::sampling
