// Draws each row's token from its summaries: with a warp where no row is filtered, and else with a team.
//
// Without a top-k, each warp of a CTA proposes a token of the whole row, and the first that the filters keep
// is the result. One pass over the row tests several. Only if all fail is a cutoff found, as it is for a
// top-k.
#include "kernels/sampling/selectors.cuh"

namespace kernrt::sampling {
namespace {

__device__ void write_token(const SampleParams& params, int32_t row, int32_t token, float log_probability) {
  *params.tokens.at<int32_t>(row) = token;
  if (params.logprobs) *params.logprobs.at<float>(row) = log_probability;
}

// Calls `draw_filtered(row, random)` for a row that needs it. One thread writes, after `sync()`: the results
// may take the place of an option.
template <class DrawFiltered, class Sync>
__device__ __forceinline__ void sample_row(const SampleParams& params, int32_t index, int32_t source,
                                           DrawFiltered draw_filtered, Sync sync) {
  Row::Draw drawn{0.f, kNoToken};
  float log_probability = NAN;
  if (source >= 0) {
    const RandomBits random = params.seeds.of_row(index);
    const Row row(params.input, index, source);
    const Distribution& distribution = row.distribution;
    if (distribution.options.are_valid() && !distribution.is_empty()) {
      drawn = distribution.is_certain() ? row.first() : draw_filtered(row, random);
      if (params.logprobs) log_probability = distribution.log_probability(drawn.value);
    }
  }
  sync();
  if (threadIdx.x == 0 && blockIdx.x == 0) write_token(params, index, drawn.token, log_probability);
}

__global__ void __launch_bounds__(kRowCtaThreads) draw_plainly(const __grid_constant__ SampleParams params) {
  const uint32_t index = this_row();
  wait_for_predecessor();
  if (index >= params.input.shape.rows) return;
  sample_row(
      params, index, params.input.source_of(index),
      [](const Row& row, const RandomBits& random) { return row.draw(uniform_of(random, 0)); },
      [] { __syncwarp(); });
}

constexpr int kTestedAtOnce = 4;

// The units ahead of each of some proposals, which rise. One that is absent is kProposals.
__device__ __forceinline__ void weigh_ahead(const Row& row, const int (&tested)[kTestedAtOnce], float scale,
                                            uint32_t (&ahead)[kTestedAtOnce]) {
  const TeamStorage& storage = Team::storage();
  const Ranking& ranking = row.distribution.ranking;
  const Weigher& weigher = row.distribution.weigher;
  const Team team(true);
#pragma unroll
  for (uint32_t& mass : ahead) mass = 0;
  team.for_each_slice(row, ranking.value_of(storage.proposals[tested[0]]),
                      [&](int slice, const float (&block)[kBlockTokens]) {
                        // An equal is ahead if it is in an earlier slice. Those in the proposal's own were
                        // counted with it.
                        float least[kTestedAtOnce], masses[kTestedAtOnce] = {};
#pragma unroll
                        for (int at = 0; at < kTestedAtOnce; ++at) {
                          const Rank rank = storage.proposals[tested[at] % kProposals];
                          const uint32_t key = key_of(ranking.value_of(rank)) +
                                               (slice >= ranking.token_of(rank) / kSliceTokens);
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
                      });
  team.add_up(ahead);
#pragma unroll
  for (int at = 0; at < kTestedAtOnce; ++at) {
    const int proposal = tested[at] % kProposals;
    ahead[at] +=
        units(storage.ties_before[proposal] * weigher(ranking.value_of(storage.proposals[proposal])), scale);
  }
}

// The first proposal that stays, or 0. Then `floor` has risen above them all.
__device__ __forceinline__ Rank try_proposals(const Row& row, const RandomBits& random, Rank& floor) {
  static_assert(kProposals == kFilterWarps);
  TeamStorage& storage = Team::storage();
  const Distribution& distribution = row.distribution;
  int32_t ties;
  const Row::Draw own = row.draw(uniform_of(random, warp_id()), &ties);
  if (lane_id() == 0) {
    storage.proposals[threadIdx.x / kWarpSize] = distribution.ranking.of(own.value, own.token);
    storage.ties_before[threadIdx.x / kWarpSize] = ties;
  }
  __syncthreads();

  // A proposal matters only if it is ahead of all before it, since those will have failed.
  floor = min_p_floor(distribution);
  uint32_t contenders = 0;
#pragma unroll
  for (int at = 0; at < kProposals; ++at) {
    if (storage.proposals[at] < floor) continue;
    contenders |= 1u << at;
    floor = storage.proposals[at] + 1;
  }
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
    uint32_t ahead[kTestedAtOnce];
    weigh_ahead(row, tested, scale, ahead);
#pragma unroll
    for (int at = 0; at < kTestedAtOnce; ++at) {
      if (tested[at] < kProposals && ahead[at] < target) return storage.proposals[tested[at]];
    }
  }
  return 0;
}

__global__ void __launch_bounds__(kFilterThreads, X_OCC)
    draw_with_filters(const __grid_constant__ SampleParams params) {
  const uint32_t index = this_row();
  wait_for_predecessor();
  if (index >= params.input.shape.rows) return;
  const int32_t source = params.input.source_of(index), vocabulary = params.input.shape.vocabulary;
  const BlockTops tops(params.input, index, greater(source, 0));
  if (source >= 0) tops.prefetch();
  auto draw_filtered = [&](const Row& row, const RandomBits& random) {
    const Distribution& distribution = row.distribution;
    Rank floor = 0, drawn = distribution.options.top_k > 0 ? 0 : try_proposals(row, random, floor);
    if (drawn == 0) {
      with_selector(row, tops, floor, [&](auto& selector, Rank least) {
        drawn = draw_kept(selector, vocabulary, apply_filters(selector, distribution, least),
                          uniform_of(random, kProposals));
      });
    }
    return Row::Draw{distribution.ranking.value_of(drawn), distribution.ranking.token_of(drawn)};
  };
  sample_row(params, index, source, draw_filtered,
             [] { gridDim.x > 1 ? sync_cluster_after_reads() : __syncthreads(); });
}

}  // namespace

void run_cuda(const SampleParams& params, const Stream& stream) {
  const Input& input = params.input;
  if (input.shape.rows == 0) return;
  launch_summarise(input, stream);
  if (input.block_tops == nullptr)
    return launch<draw_plainly>(launch_shape(stack_rows(input.shape.rows, kWarpSize, 1, stream.gpu)), stream,
                                params);
  launch<draw_with_filters>(team_shape(input.shape.rows, choose_cluster(input, stream.gpu)), stream, params);
}

}  // namespace kernrt::sampling
