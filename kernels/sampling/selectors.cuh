// The GPU's selectors (see filters.h), and the choice between them. All give the same answers.
//
// The blocks' maxima tell which blocks hold tokens above a floor. Where those tokens are few, every CTA of
// the cluster gathers them all and goes on alone. Otherwise the CTAs share passes over the row.
#pragma once

#include "kernels/sampling/team.cuh"

namespace kernrt::sampling {

// Appends `entry(i)` for each bit i of `chosen`. The count goes on beyond the list's end.
template <int kBits, class T, class Entry>
__device__ __forceinline__ void append(T (&list)[kListTokens], uint32_t& count, uint32_t chosen,
                                       Entry entry) {
  if (chosen == 0) return;
  uint32_t at = atomicAdd(&count, __popc(chosen));
  if (at + __popc(chosen) > kListTokens) return;
#pragma unroll
  for (int bit = 0; bit < kBits; ++bit) {
    if (chosen & 1u << bit) list[at++] = entry(bit);
  }
}

template <int kCount>
__device__ __forceinline__ uint32_t bits_within(const float (&values)[kCount], float low,
                                                float high = INFINITY) {
  uint32_t bits = 0;
#pragma unroll
  for (int at = 0; at < kCount; ++at) {
    if (values[at] >= low && values[at] <= high) bits |= 1u << at;
  }
  return bits;
}

// A few listed tokens in their order. The CTA sorts them, and then one warp goes on, with a run for each
// lane.
class SortedSelector {
 public:
  __device__ SortedSelector(const Distribution& row, int count)
      : begin_(lesser(count, lane_id() * ceil_div(count, kWarpSize))),
        end_(lesser(count, begin_ + ceil_div(count, kWarpSize))),
        count_(count) {
    TeamStorage& storage = Team::storage();
    const EntrySum sum(count);
    const Rank rank = sum.entry() < count ? storage.list[sum.entry()] : 0;
    const uint32_t ahead = sum.of([&](int at) { return storage.list[at] > rank; });
    if (sum.leads()) {
      storage.sorted.ranks[ahead] = rank;
      storage.sorted.weights[ahead] = row.weigher(row.ranking.value_of(rank));
    }
    __syncthreads();
  }

  __device__ __forceinline__ Prefix shortest_prefix(Rank last, float scale, uint32_t target) const {
    const Rank* ranks = Team::storage().sorted.ranks;
    if (scale == kByCount) return {target <= count_ ? greater(ranks[target - 1], last) : last};
    const uint32_t own = own_mass(last, scale), through = sum_through_lane(own);
    const uint32_t reached = __ballot_sync(kAllLanes, through >= target);
    if (reached == 0) return {last, __shfl_sync(kAllLanes, through, kWarpSize - 1)};
    const int lane = __ffs(reached) - 1;
    uint32_t mass = __shfl_sync(kAllLanes, through - own, lane);
#pragma unroll 1
    for (int at = __shfl_sync(kAllLanes, begin_, lane);; ++at) {
      mass += units(Team::storage().sorted.weights[at], scale);
      if (mass >= target) return {ranks[at], mass};
    }
  }

  __device__ __forceinline__ uint32_t mass_of(Rank last, float scale) const {
    return __reduce_add_sync(kAllLanes, own_mass(last, scale));
  }

  template <class Body>
  __device__ __forceinline__ void for_each(Rank last, Body body) const {
    const Rank* ranks = Team::storage().sorted.ranks;
    for (int at = begin_; at < end_ && ranks[at] >= last; ++at) body(ranks[at]);
  }

 private:
  __device__ __forceinline__ uint32_t own_mass(Rank last, float scale) const {
    const auto& sorted = Team::storage().sorted;
    uint32_t mass = 0;
#pragma unroll 1
    for (int at = begin_; at < end_; ++at)
      mass += sorted.ranks[at] >= last ? units(sorted.weights[at], scale) : 0;
    return mass;
  }

  int begin_, end_;
  uint32_t count_;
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
                         const Crossing crossing = team_.tally(rest, pass > 0, [&] {
                           const int key_shift = window.shift - row.ranking.id_bits();
                           if (pass == 0 && key_shift >= 0 && goes_by_values(last)) {
                             const uint32_t first_key = key_of(row.total.top);
                             return measure_values(last, scale, [&](bool within, float value, uint32_t mass) {
                               const uint32_t bin = (first_key - key_of(value)) >> key_shift;
                               atomicAdd(&storage.bins[within ? bin : kBins + lane_id()], mass);
                             });
                           }
                           for_each_within(listed, window.last, window.first, [&](Rank rank, float value) {
                             const uint32_t mass = measure(row, value, scale);
                             atomicAdd(&storage.bins[window.bin_of(rank)], mass);
                             if (pass > 0) Team::note_token(rank, mass);
                             if (lists)
                               append<1>(storage.list, storage.listed_tokens, 1, [&](int) { return rank; });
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
    if (goes_by_values(last)) {
      measure_values(last, scale, [&](bool within, float, uint32_t added) { mass[0] += within ? added : 0; });
    } else {
      for_each_within(listed_, last, row_.distribution.first_rank(),
                      [&](Rank, float value) { mass[0] += measure(row_.distribution, value, scale); });
    }
    team_.add_up(mass);
    return mass[0];
  }

  template <class Body>
  __device__ __forceinline__ void for_each(Rank last, Body body) const {
    for_each_within(listed_, last, row_.distribution.first_rank(), [&](Rank rank, float) { body(rank); });
  }

 private:
  __device__ bool goes_by_values(Rank last) const {
    return !listed_ && row_.distribution.ranking.is_last_of_value(last);
  }

  // For a pass that may take most of the row, with no branch and no 64-bit rank. Calls `body(within, value,
  // mass)`.
  template <class Body>
  __device__ __forceinline__ void measure_values(Rank last, float scale, Body body) const {
    const float low = row_.distribution.ranking.value_of(last);
    team_.for_each_slice(row_, low, [&](int, const float (&block)[kBlockTokens], auto) {
      auto measure_by = [&](auto mass_of) {
#pragma unroll
        for (float value : block) body(value >= low, value, mass_of(value));
      };
      if (scale == kByCount) return measure_by([](float) { return 1u; });
      row_.distribution.weigher.with_form(
          [&](auto weigh) { measure_by([&](float value) { return units(weigh(value), scale); }); });
    });
  }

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
    team_.for_each_slice(row_, low, [&](int slice, const float (&block)[kBlockTokens], auto reread) {
      // A lane visits only its own hits.
      for (uint32_t hits = bits_within(block, low, high); hits != 0; hits &= hits - 1) {
        const int32_t token = token_of(slice, lane_id(), __ffs(hits) - 1);
        const float value = reread(__ffs(hits) - 1);
        if (const Rank rank = ranking.of(value, token); rank >= last && rank <= first) body(rank, value);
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
  BlockTops() = default;
  __device__ BlockTops(const Input& input, int32_t row, int32_t source)
      : tops_(input.block_tops + input.first_slice(row, source) * kSliceBlocks),
        count_(input.shape.slices() * kSliceBlocks) {}

  // So that they arrive with the summaries.
  __device__ void prefetch() const {
    if (const int at = threadIdx.x * kAtOnce; at < count_)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(tops_ + at));
  }

  // A value that at least `k` tokens reach, and seldom many more.
  __device__ __forceinline__ float floor_of_top(const Row& row, uint32_t k) const {
    // With as many whole slices as that, the least of their maxima is a first floor.
    const uint32_t last = key_of(k < row.shape.slices() ? fmaxf(row.least_top, -FLT_MAX) : -FLT_MAX);
    const Prefix prefix = narrow_down(
        last, key_of(row.distribution.total.top), k, 8 + k / 4,
        [&](const Window& window, uint32_t rest, int) {
          const auto first = static_cast<uint32_t>(window.first),
                     span = static_cast<uint32_t>(window.first - window.last);
          return Team(false).tally(rest, false, [&] {
            for_each([&](int, const float (&tops)[kAtOnce]) {
#pragma unroll
              for (float top : tops) {
                const uint32_t behind = first - key_of(top);
                atomicAdd(&Team::storage().bins[behind <= span ? behind >> window.shift : kBins + lane_id()],
                          1u);
              }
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
    for_each([&](int first, const float (&tops)[kAtOnce]) {
      append<kAtOnce>(storage.blocks, storage.listed_blocks, bits_within(tops, least),
                      [&](int at) { return first + at; });
    });
    __syncthreads();
    const uint32_t blocks = storage.listed_blocks;
    if (blocks > most_blocks) return false;
    for (uint32_t item = threadIdx.x; item < blocks * kRuns; item += kFilterThreads) {
      const int32_t block = storage.blocks[item / kRuns];
      const int32_t first = token_of(block / kSliceBlocks, block % kSliceBlocks, item % kRuns * kRunTokens);
      float run[kRunTokens];
      row.values.load(first, run);
      append<kRunTokens>(storage.list, storage.listed_tokens, bits_within(run, least),
                         [&](int at) { return ranking.of(run[at], first + at); });
    }
    __syncthreads();
    return storage.listed_tokens <= kListTokens;
  }

 private:
  static constexpr int kAtOnce = 8;

  template <class Body>
  __device__ __forceinline__ void for_each(Body body) const {
#pragma unroll 1

    for (int first = threadIdx.x * kAtOnce; first < count_; first += kFilterThreads * kAtOnce) {
      const float4 low = *reinterpret_cast<const float4*>(tops_ + first),
                   high = *reinterpret_cast<const float4*>(tops_ + first + 4);
      const float tops[kAtOnce] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      body(first, tops);
    }
  }

  const float* tops_ = nullptr;
  int32_t count_ = 0;
};

// For a row that is not empty, calls `body(selector, floor)` in the CTA's first warp at least. No token under
// `least` stays.
template <class Body>
__device__ __forceinline__ void with_selector(const Row& row, const BlockTops& tops, Rank least, Body body) {
  // Gathering that fails is wasted, and without a top-k the floor is far under most cutoffs.
  constexpr uint32_t kBlocksWithoutTopK = 512;
  const Distribution& distribution = row.distribution;
  const int32_t k = distribution.options.top_k;
  const Rank floor = greater(
      least, floor_of(distribution, row.shape.vocabulary, k > 0 ? tops.floor_of_top(row, k) : -INFINITY));
  const bool is_hopeless = k == 0 && row.shape.slices() * kSliceBlocks > kBlocksWithoutTopK &&
                           distribution.ranking.last_of(row.least_top) >= floor;
  const bool listed = !is_hopeless && tops.gather(row, floor, k > 0 ? kListTokens : kBlocksWithoutTopK);
  if (listed && Team::storage().listed_tokens <= kMostSorted) {
    SortedSelector selector(distribution, Team::storage().listed_tokens);
    if (warp_id() == 0) body(selector, floor);
  } else {
    RadixSelector selector(row, listed);
    body(selector, floor);
  }
}

}  // namespace kernrt::sampling
