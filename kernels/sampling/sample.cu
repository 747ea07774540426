// Draws each row's token from its summaries: with a warp where no row is filtered, and else with a team.
//
// Without a top-k, each warp of a CTA proposes a token of the whole row, and the first that the filters keep
// is the result. One pass over the row tests several. Only if all fail is a cutoff found, as it is for a
// top-k.
#include "kernels/sampling/selectors.cuh"

namespace kernrt::sampling {
namespace {

// Calls `draw(row)` for a row that has a token. One thread writes, after `sync()`: the results may take the
// place of an option.
template <class Draw, class Sync>
__device__ __forceinline__ void sample_row(const SampleParams& params, int32_t index, int32_t source,
                                           const BlockTops& tops, Draw draw, Sync sync) {
  int32_t* out = params.tokens.at<int32_t>(index);
  Row row(params.input, index, greater(source, 0));
  const bool is_valid = source >= 0 && row.distribution.options.are_valid();
  int32_t token = kNoToken;
  float log_probability = NAN;
  wait_for_predecessor();
  if (is_valid && row.distribution.options.top_k > 0) tops.prefetch();
  if (is_valid) row.add_up_summaries();
  if (is_valid && !row.distribution.is_empty()) {
    token = draw(row);
    if (params.logprobs) log_probability = row.distribution.log_probability(row.values[token]);
  }
  sync();
  if (threadIdx.x != 0 || blockIdx.x != 0) return;
  *out = token;
  if (params.logprobs) *params.logprobs.at<float>(index) = log_probability;
}

// Where draws share summaries, the first pass cannot have made them.
template <bool kWasDrawn>
__global__ void __launch_bounds__(kRowCtaThreads) draw_plainly(const __grid_constant__ SampleParams params) {
  const uint32_t index = this_row();
  if (index >= params.input.shape.rows) return wait_for_predecessor();
  see_inputs();
  const Shares shares(params.seeds.of_row(index), 0);
  auto draw = [&](const Row& row) {
    const bool is_certain = row.distribution.is_certain();
    if constexpr (kWasDrawn) {
      return row.summaries[is_certain ? row.top_slice() : row.draw_slice(shares)].token;
    } else {
      float block[kBlockTokens];
      return is_certain ? row.first_token() : row.draw(shares, block);
    }
  };
  sample_row(params, index, params.input.source_of(index), BlockTops{}, draw, [] { __syncwarp(); });
}

constexpr int kTestedAtOnce = 4;

// Adds this thread's part of the units ahead of each of some proposals, in the slices from `first_turn` up to
// `end`. The proposals rise, and one that is absent is kProposals.
__device__ __forceinline__ void weigh_ahead(const Row& row, const int (&tested)[kTestedAtOnce], float scale,
                                            int first_turn, int end, uint32_t (&ahead)[kTestedAtOnce]) {
  const TeamStorage& storage = Team::storage();
  const Ranking& ranking = row.distribution.ranking;
  const Weigher& weigher = row.distribution.weigher;
  const Team team(true);
  team.for_each_slice(
      row, ranking.value_of(storage.proposals[tested[0]]),
      [&](int slice, const float (&block)[kBlockTokens], auto) {
        // An equal is ahead if it is in an earlier slice. Those in the proposal's own were
        // counted with it.
        float least[kTestedAtOnce], masses[kTestedAtOnce] = {};
#pragma unroll
        for (int at = 0; at < kTestedAtOnce; ++at) {
          const Rank rank = storage.proposals[tested[at] % kProposals];
          const uint32_t key =
              key_of(ranking.value_of(rank)) + (slice >= ranking.token_of(rank) / kSliceTokens);
          least[at] = value_with(key);
        }
        auto add_weights = [&]<int kTested>(auto weigh) {
#pragma unroll
          for (float value : block) {
            const float weight = weigh(value);
#pragma unroll
            for (int at = 0; at < kTested; ++at) {
              if (value >= least[at]) masses[at] = __fadd_rn(masses[at], weight);
            }
          }
        };
        weigher.with_form([&](auto weigh) {
          if (tested[2] == kProposals) return add_weights.template operator()<2>(weigh);
          add_weights.template operator()<kTestedAtOnce>(weigh);
        });
#pragma unroll
        for (int at = 0; at < kTestedAtOnce; ++at) ahead[at] += units(masses[at], scale);
      },
      first_turn, end);
}

// The first of them that has less than `target` ahead of it, or 0.
//
// Where the batch leaves a row one CTA, memory is the bound. So the pass stops once the first proposal would
// stay even if all the slices that remain were ahead of it, which is usually after a third of them.
template <bool kStopsEarly>
__device__ __forceinline__ Rank test_proposals(const Row& row, const int (&tested)[kTestedAtOnce],
                                               float scale, uint32_t target) {
  const Rank* proposals = Team::storage().proposals;

  uint32_t ahead[kTestedAtOnce];
#pragma unroll
  for (int at = 0; at < kTestedAtOnce; ++at)
    ahead[at] =
        blockIdx.x + threadIdx.x == 0 ? units(Team::storage().tie_masses[tested[at] % kProposals], scale) : 0;
  if constexpr (kStopsEarly) {
    const int slices = row.shape.slices(), stride = greater(2, slices / (3 * kFilterWarps) + 1);
    // Far above any rounding, so that the whole pass would agree.
    const uint32_t margin = (1 << 20) + slices * kSliceBlocks;
#pragma unroll 1
    for (int turn = 0; turn * kFilterWarps < slices; turn += stride) {
      const float rest =
          row.mass_from(turn * kFilterWarps, row.distribution.ranking.value_of(proposals[tested[0]]));
      // At the start, `rest` includes the ties.
      uint32_t so_far[] = {turn > 0 ? ahead[0] : 0};
      if (turn > 0) Team(false).add_up(so_far);
      if (so_far[0] + units(rest, scale) + margin < target) return proposals[tested[0]];
      weigh_ahead(row, tested, scale, turn, (turn + stride) * kFilterWarps, ahead);
    }
  } else {
    weigh_ahead(row, tested, scale, 0, INT32_MAX, ahead);
  }
  Team(true).add_up(ahead);
#pragma unroll
  for (int at = 0; at < kTestedAtOnce; ++at) {
    if (tested[at] < kProposals && ahead[at] < target) return proposals[tested[at]];
  }
  return 0;
}

// Memory would be idle until the test begins. Light slices may not be needed.
__device__ __forceinline__ void prefetch_heavy_slices(const Row& row) {
  const Team team(true);
  const int slices = row.shape.slices();
  if (team.first_slice() >= slices) return;
  const Summary summary = row.summaries[team.first_slice()];
  if (summary.mass * row.distribution.weigher(summary.top) * (8.f * slices) < row.distribution.total.mass)
    return;
  row.values.prefetch_slice(team.first_slice());
  row.values.prefetch_slice(team.first_slice() + team.warps());
}

// The first proposal that stays, or 0. Then `floor` has risen above them all.
template <bool kStopsEarly>
__device__ __forceinline__ Rank try_proposals(const Row& row, const Shares& shares, Rank& floor) {
  static_assert(kProposals == kFilterWarps);
  TeamStorage& storage = Team::storage();
  const Distribution& distribution = row.distribution;

  float block[kBlockTokens];
  const int32_t token = row.draw(shares, block), offset = token % kSliceTokens - token_of(0, lane_id(), 0);
  const float value = row.values[token];
  if (distribution.options.top_p < 1.f) prefetch_heavy_slices(row);

  int32_t ties = 0;
#pragma unroll
  for (int at = 0; at < kBlockTokens; ++at) ties += block[at] == value && token_of(0, 0, at) < offset;
  ties = __reduce_add_sync(kAllLanes, ties);
  if (lane_id() == 0) {
    storage.proposals[threadIdx.x / kWarpSize] = distribution.ranking.of(value, token);
    storage.tie_masses[threadIdx.x / kWarpSize] = ties * distribution.weigher(value);
  }
  __syncthreads();

  // A proposal matters only if it is ahead of all before it, since those will have failed.
  const Rank least = min_p_floor(distribution), own = storage.proposals[lane_id() % kProposals];
  Rank best = own;
#pragma unroll
  for (int distance = 1; distance < kProposals; distance *= 2)
    best = greater(best, __shfl_up_sync(kAllLanes, best, distance, kProposals));
  const Rank before = __shfl_up_sync(kAllLanes, best, 1);
  uint32_t contenders =
      __ballot_sync(kAllLanes, lane_id() < kProposals && own >= least && (lane_id() == 0 || own > before));
  floor = __shfl_sync(kAllLanes, best, kProposals - 1) + 1;
  if (contenders != 0 && distribution.options.top_p == 1.f) return storage.proposals[__ffs(contenders) - 1];

  const float scale = scale_for(distribution.total.mass);
  const uint32_t target = top_p_target(distribution.options, units(distribution.total.mass, scale));
  while (contenders != 0) {
    int tested[kTestedAtOnce];
#pragma unroll
    for (int& proposal : tested) {
      proposal = __ffs(contenders | 1u << kProposals) - 1;
      contenders &= contenders - 1;
    }
    if (const Rank kept = test_proposals<kStopsEarly>(row, tested, scale, target)) return kept;
  }
  return 0;
}

template <bool kStopsEarly>
__global__ void __launch_bounds__(kFilterThreads, 1)
    draw_with_filters(const __grid_constant__ SampleParams params) {
  if (this_row() >= params.input.shape.rows) return wait_for_predecessor();
  see_inputs();
  const int32_t index = latest_row_first(params.input.shape), source = params.input.source_of(index);
  const BlockTops tops(params.input, index, greater(source, 0));
  const RandomBits random = params.seeds.of_row(index);
  const Shares shares(random, warp_id());
  const double share = share_of_kept(random);
  auto draw = [&](const Row& row) __attribute__((always_inline)) {
    const Distribution& distribution = row.distribution;
    if (distribution.is_certain()) return row.first_token();
    Rank floor = 0,
         drawn = distribution.options.top_k > 0 ? 0 : try_proposals<kStopsEarly>(row, shares, floor);
    if (drawn == 0) {
      with_selector(row, tops, floor, [&](auto& selector, Rank least) __attribute__((always_inline)) {
        drawn =
            draw_kept(selector, row.shape.vocabulary, apply_filters(selector, distribution, least), share);
      });
    }
    return distribution.ranking.token_of(drawn);
  };
  sample_row(params, index, source, tops, draw, [] { Team(true).sync_after_reads(); });
}

}  // namespace

void run_cuda(const SampleParams& params, const Stream& stream) {
  const Input& input = params.input;
  if (input.shape.rows == 0) return;
  const bool filters = input.block_tops != nullptr, draws_first = !filters && !input.summarises_sources;
  launch_summarise(input, stream, draws_first ? &params.seeds : nullptr);
  if (filters) {
    const int cluster = cluster_to_draw(input, stream.gpu);
    const LaunchShape team = team_shape(input.shape.rows, cluster);
    return cluster == 1 ? launch<draw_with_filters<true>>(team, stream, params)
                        : launch<draw_with_filters<false>>(team, stream, params);
  }
  const LaunchShape shape = launch_shape(stack_rows(input.shape.rows, kWarpSize, 1, stream.gpu));
  draws_first ? launch<draw_plainly<true>>(shape, stream, params)
              : launch<draw_plainly<false>>(shape, stream, params);
}

}  // namespace kernrt::sampling
