#include "kernels/sampling/cpu_row.h"

namespace kernrt::sampling {
namespace {

Summary summary_of(const Shape& shape, float temperature, float* values, int count) {
  simd::Floats tops = simd::splat(-INFINITY), masses{};
  for (int at = 0; at < count; at += simd::kLanes) tops = simd::max(tops, simd::load(values + at));
  const float top = simd::horizontal_max(tops);
  weigh_values(shape, temperature, top, values, count);
  for (int at = 0; at < count; at += simd::kLanes) masses += simd::load(values + at);
  return {top, simd::horizontal_sum(masses)};
}

Distribution total_up(const Shape& shape, const Options& options, std::span<const Summary> summaries) {
  Distribution row(shape, options);
  row.set_top(std::ranges::max(summaries, {}, &Summary::top).top);
  double mass = 0;
  for (const Summary& summary : summaries) mass += summary.mass * row.weigher(summary.top);
  row.total.mass = static_cast<float>(mass);
  return row;
}

// Where the sum of some masses passes a share of their total.
template <class Mass>
int32_t pick(int32_t count, float share, Mass mass_of) {
  double total = 0, through = 0;
  for (int32_t at = 0; at < count; ++at) total += mass_of(at);
  int32_t at = 0;
  while (at < count - 1 && (through += mass_of(at)) <= share * total) ++at;
  return at;
}

}  // namespace

void weigh_values(const Shape& shape, float temperature, float top, float* values, int count) {
  const Weigher weigher = Weigher(shape.of_probs, temperature).under(top);
  simd::vectorised([&] {
    if (shape.of_probs) {
      return weigher.with_form([&](auto weigh) { std::transform(values, values + count, values, weigh); });
    }
    const float base = greater(top, -FLT_MAX), rate = 1.f / divisor_for(temperature);
    for (int at = 0; at < count; at += simd::kLanes)
      simd::store(values + at, simd::exp(simd::min(simd::Floats{}, (simd::load(values + at) - base) * rate)));
  });
}

void summarise(const Input& input) {
  const int32_t slices = input.shape.slices();
  parallel_for(
      int64_t{input.summarised_rows()} * slices,
      grain_for_rows_of(clamped(input.shape.vocabulary, 1, kSliceTokens)), [&](int64_t begin, int64_t end) {
        CpuValues::Slice values;
        for (int64_t index = begin; index < end; ++index) {
          const auto row = static_cast<int32_t>(index / slices),
                     source = input.summarises_sources ? row : input.source_of(row);
          if (source < 0) continue;
          const int count = CpuValues(input, source).load(static_cast<int32_t>(index % slices), values);
          const float temperature = input.temperature.of(input.summarises_sources ? 0 : row, read_float);
          simd::vectorised(
              [&] { input.summaries[index] = summary_of(input.shape, temperature, values, count); });
        }
      });
}

CpuRow::CpuRow(const Input& input, int32_t row, int32_t source)
    : shape(input.shape),
      values(input, source),
      summaries(input.summaries + input.first_slice(row, source), shape.slices()),
      distribution(total_up(shape, input.options_of(row, read_float), summaries)) {}

Rank CpuRow::first() const {
  const float top = distribution.total.top;
  const auto slice =
      static_cast<int32_t>(std::ranges::find(summaries, top, &Summary::top) - summaries.begin());
  CpuValues::Slice loaded;
  const auto at = static_cast<int32_t>(std::find(loaded, loaded + values.load(slice, loaded), top) - loaded);
  return distribution.ranking.of(top, slice * kSliceTokens + at);
}

Rank CpuRow::draw(const Shares& shares) const {
  // In the order of the GPU's lanes.
  const int32_t run = ceil_div(shape.slices(), kSliceBlocks);
  auto slice_at = [&](int32_t at) { return at % run * kSliceBlocks + at / run; };
  const int32_t slice =
      slice_at(pick(lesser(shape.slices(), kSliceBlocks) * run, shares.slice, [&](int32_t at) {
        return slice_at(at) < shape.slices()
                   ? summaries[slice_at(at)].mass * distribution.weigher(summaries[slice_at(at)].top)
                   : 0.f;
      }));
  CpuValues::Slice loaded, weights;
  const int count = values.load(slice, loaded);
  std::copy_n(loaded, count, weights);
  weigh_values(shape, distribution.options.temperature, summaries[slice].top, weights, count);
  float masses[kSliceBlocks] = {};
  for (int at = 0; at < count; ++at) masses[at % kRunStride / kRunTokens] += weights[at];
  const int32_t block = pick(kSliceBlocks, shares.block, [&](int32_t at) { return masses[at]; });
  const int32_t offset =
      token_of(0, block, pick(kBlockTokens, shares.token, [&](int32_t at) {
                 return token_of(0, block, at) < count ? weights[token_of(0, block, at)] : 0.f;
               }));
  return distribution.ranking.of(loaded[offset], slice * kSliceTokens + offset);
}

Rank CpuRow::floor() const {
  // The least of the maxima of k groups of slices.
  const int64_t k = distribution.options.top_k, slices = std::ssize(summaries);
  float least = k > 0 && k <= slices ? INFINITY : -INFINITY;
  for (int64_t group = 0; group < k && k <= slices; ++group) {
    const auto members = summaries.first((group + 1) * slices / k).subspan(group * slices / k);
    least = lesser(least, std::ranges::max(members, {}, &Summary::top).top);
  }
  return floor_of(distribution, shape.vocabulary, least);
}

CpuSelector::CpuSelector(const CpuRow& row, Rank floor) : row_(row) {
  if (floor == row.distribution.last_rank() && row.shape.vocabulary > kListTokens) return;
  row.for_each_within(floor, row.distribution.first_rank(), [&](Rank rank, float) { append(rank); });
  lists_all_ = count_ <= kListTokens;
}

template <class Body>
void CpuSelector::for_each_within(bool listed, Rank last, Rank first, Body body) const {
  if (!listed) return row_.for_each_within(last, first, body);
  for (const Rank rank : std::span(list_, count_)) {
    if (rank >= last && rank <= first) body(rank, row_.distribution.ranking.value_of(rank));
  }
}

Prefix CpuSelector::shortest_prefix(Rank last, float scale, uint32_t target) {
  const Distribution& row = row_.distribution;
  bool listed = lists_all_;
  return narrow_down(last, row.first_rank(), target, scale == kByCount,
                     [&](const Window& window, uint32_t rest, int pass) {
                       const bool lists = !listed && pass > 0;
                       if (lists) count_ = 0;
                       uint32_t bins[kBins] = {};
                       for_each_within(listed, window.last, window.first, [&](Rank rank, float value) {
                         bins[window.bin_of(rank)] += measure(row, value, scale);
                         if (lists) append(rank);
                       });
                       listed |= lists && count_ <= kListTokens;
                       uint32_t bin = 0, before = 0;
                       while (bin < kBins && before + bins[bin] < rest) before += bins[bin++];
                       return Crossing{bin, before, bin < kBins ? before + bins[bin] : before};
                     });
}

uint32_t CpuSelector::mass_of(Rank last, float scale) const {
  uint32_t mass = 0;
  for_each_within(lists_all_, last, row_.distribution.first_rank(),
                  [&](Rank, float value) { mass += measure(row_.distribution, value, scale); });
  return mass;
}

}  // namespace kernrt::sampling
