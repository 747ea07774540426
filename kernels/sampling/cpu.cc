// The ops on the CPU. Threads share the summaries by slices, and the rest by rows.
#include "kernels/sampling/cpu_row.h"

namespace kernrt::sampling {
namespace {

template <class Body>
void summarise_and_visit(const Input& input, Body body) {
  if (input.shape.rows == 0) return;
  summarise(input);
  parallel_for(input.shape.rows, grain_for_rows_of(greater(input.shape.vocabulary, kSliceTokens)),
               [&](int64_t begin, int64_t end) {
                 for (int64_t index = begin; index < end; ++index) body(static_cast<int32_t>(index));
               });
}

// The GPU's token, though the GPU tests its proposals without finding the cutoff.
Rank draw_token(const CpuRow& row, const RandomBits& random) {
  const Distribution& distribution = row.distribution;
  if (distribution.is_certain()) return row.first();
  if (!distribution.options.filter()) return row.draw({random, 0});
  const Rank floor = row.floor();
  CpuSelector selector(row, floor);
  const Kept kept = apply_filters(selector, distribution, floor);
  for (uint32_t proposal = 0; proposal < kProposals && distribution.options.top_k == 0; ++proposal) {
    if (const Rank drawn = row.draw({random, proposal}); drawn >= kept.prefix.last) return drawn;
  }
  return draw_kept(selector, row.shape.vocabulary, kept, share_of_kept(random));
}

Cutoff cutoff_of(const FilterParams& params, CpuRow& row) {
  Distribution& distribution = row.distribution;
  if (!distribution.is_empty()) keep_first_if_certain(params, distribution);
  if (distribution.is_empty() || !distribution.options.filter())
    return cutoff_without_filters(params, distribution);
  const Rank floor = row.floor();
  CpuSelector selector(row, floor);
  return find_cutoff(selector, params, distribution, floor);
}

template <class T>
void write_row(const FilterParams& params, const CpuRow& row, const Cutoff& cutoff, const T* source, T* out) {
  const Ranking& ranking = row.distribution.ranking;
  CpuValues::Slice values;
  for (int32_t first = 0; first < row.shape.vocabulary; first += kSliceTokens) {
    const int count = lesser(kSliceTokens, row.shape.vocabulary - first),
              padded = row.values.load(first / kSliceTokens, values);
    const float least = ranking.value_of(cutoff.last);
    const int32_t last_equal = ranking.token_of(cutoff.last) - first;
    for (int at = 0; at < padded; ++at)
      values[at] =
          (values[at] > least) | ((values[at] == least) & (at <= last_equal)) ? values[at] : -INFINITY;
    if (params.gives_logits) {
      // Copied, since a store would saturate.
      for (int at = 0; at < count; ++at)
        out[first + at] = values[at] == -INFINITY ? minus_infinity<T>() : source[first + at];
      continue;
    }
    weigh_values(row.shape, row.distribution.options.temperature, cutoff.top, values, padded);
    simd::for_each_vector(count, [&](int64_t start, int lanes) {
      simd::store(out + first + start, simd::load(values + start) * cutoff.factor, lanes);
    });
  }
}

}  // namespace

void run_cpu(const SampleParams& params) {
  summarise_and_visit(params.input, [&](int32_t index) {
    int32_t token = kNoToken;
    float log_probability = NAN;
    if (const int32_t source = params.input.source_of(index); source >= 0) {
      const CpuRow row(params.input, index, source);
      if (const Distribution& distribution = row.distribution; !distribution.is_empty()) {
        const Rank drawn = draw_token(row, params.seeds.of_row(index));
        token = distribution.ranking.token_of(drawn);
        log_probability = distribution.log_probability(distribution.ranking.value_of(drawn));
      }
    }
    *params.tokens.at<int32_t>(index) = token;
    if (params.logprobs) *params.logprobs.at<float>(index) = log_probability;
  });
}

void run_cpu(const FilterParams& params) {
  summarise_and_visit(params.input, [&](int32_t index) {
    CpuRow row(params.input, index, index);
    const Cutoff cutoff = cutoff_of(params, row);
    dispatch_float(params.out_dtype, [&]<class T>() {
      simd::vectorised(
          [&] { write_row(params, row, cutoff, params.input.values.at<T>(index), params.out.at<T>(index)); });
    });
  });
}

void run_cpu(const TopKParams& params) {
  if (params.k == 0) return;
  summarise_and_visit(params.input, [&](int32_t index) {
    const CpuRow row(params.input, index, index);
    Rank *const ranks = params.ranks + int64_t{index} * params.k, *end = ranks;
    if (!row.distribution.is_empty()) {
      const Rank floor = row.floor(),
                 last = CpuSelector(row, floor).shortest_prefix(floor, kByCount, params.k).last;
      row.for_each_within(last, row.distribution.first_rank(), [&](Rank rank, float) { *end++ = rank; });
    }
    std::sort(ranks, end, std::greater{});
    dispatch_float(row.shape.dtype, [&]<class T>() {
      for (int32_t at = 0; at < params.k; ++at) {
        const int32_t token = ranks + at < end ? row.distribution.ranking.token_of(ranks[at]) : kNoToken;
        params.ids.at<int32_t>(index)[at] = token;
        params.values.at<T>(index)[at] =
            token == kNoToken ? minus_infinity<T>() : params.input.values.at<T>(index)[token];
      }
    });
  });
}

}  // namespace kernrt::sampling
