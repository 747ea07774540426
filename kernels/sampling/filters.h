// Every filter keeps a prefix of a row's order. This finds where it ends, for the CPU and the GPU alike.
//
// A `Selector` holds at least the tokens from some floor up, and has:
//   Prefix shortest_prefix(Rank last, float scale, uint32_t target)  that reaches `target`, or else all to
//   `last` uint32_t mass_of(Rank last, float scale)                         of the prefix that ends there
// Masses are in units of 1 / scale. Under the scale kByCount, each token is one unit.
#pragma once

#include "kernels/sampling/distribution.h"

namespace kernrt::sampling {

inline constexpr float kByCount = 0.f;

KERNRT_HD uint32_t measure(const Distribution& row, float value, float scale) {
  return scale == kByCount ? 1 : units(row.weigher(value), scale);
}

// Under kByCount, `last` need not be a token's rank, and `mass` is unspecified.
struct Prefix {
  Rank last;
  uint32_t mass;
};

inline constexpr int kBinBits = 11, kBins = 1 << kBinBits;

// Bin 0 has the greatest ranks.
struct Window {
  Rank last, first;
  int shift;

  KERNRT_HD uint32_t bin_of(Rank rank) const { return static_cast<uint32_t>((first - rank) >> shift); }
};

// The bin in which the sum of a histogram reaches a target, and the sums without and with it. If the target
// is beyond the total, `bin` is kBins. A tally that has found the very token gives only `through` and its
// `rank`.
struct Crossing {
  uint32_t bin, before, through;
  Rank rank;
};

// A radix selection. `tally(window, target, pass)` gives the Crossing of the window's histogram. The result
// may be less than `slack` beyond the target, without being the shortest.
template <class Tally>
KERNRT_HD Prefix narrow_down(Rank last, Rank first, uint32_t target, uint32_t slack, Tally tally) {
  uint32_t ahead = 0;
  for (int pass = 0;; ++pass) {
    const int shift = greater(0, bits_in(first - last) - kBinBits);
    const Crossing crossing = tally(Window{last, first, shift}, target - ahead, pass);
    const uint32_t through = ahead + crossing.through;
    if (crossing.rank != 0) return {crossing.rank, through};
    if (crossing.bin == kBins) return {last, through};
    first -= Rank{crossing.bin} << shift;
    last = first - lesser(first - last, (Rank{1} << shift) - 1);
    if (shift == 0 || through - target < slack) return {last, through};
    ahead += crossing.before;
  }
}

// Whether top-p is a share of what top-k leaves.
KERNRT_HD bool follows_top_k(const Options& options) { return options.top_k > 0 && !options.joint; }

// The first token always stays.
KERNRT_HD uint32_t top_p_target(const Options& options, uint32_t total) {
  return greater(1u, static_cast<uint32_t>(ceil(double{options.top_p} * total)));
}

KERNRT_HD Rank min_p_floor(const Distribution& row) {
  return row.options.min_p > 0.f ? row.ranking.last_of(row.weigher.value_at(row.options.min_p))
                                 : row.last_rank();
}

// No later token plays a part in the filters, given a value that top-k's tokens all reach.
KERNRT_HD Rank floor_of(const Distribution& row, int32_t vocabulary, float top_k_floor) {
  const Options& options = row.options;
  const Rank floor = row.ranking.last_of(fmaxf(fmaxf(top_k_floor, row.total.bottom), -FLT_MAX));
  if (options.top_p == 1.f) return greater(floor, min_p_floor(row));
  if (follows_top_k(options)) return floor;
  // All tokens under this weight together have less than half of what top-p drops.
  const float weight = (1.f - options.top_p) * row.total.mass / (2.f * vocabulary);
  return greater(greater(floor, min_p_floor(row)), row.ranking.last_of(row.weigher.value_at(weight)));
}

// The tokens that stay. Their mass is 0 until it is known.
struct Kept {
  Prefix prefix;
  float scale;

  // Drops the mass with any of the tokens.
  KERNRT_HD void limit_to(Rank last) {
    if (last > prefix.last) prefix = {last, 0};
  }
};

template <class Selector>
KERNRT_HD Kept apply_filters(Selector& selector, const Distribution& row, Rank floor) {
  const Options& options = row.options;
  const float mass = row.total.mass;
  Kept kept{{floor, 0}, scale_for(follows_top_k(options) ? fminf(mass, options.top_k) : mass)};
  if (options.top_k > 0) kept.limit_to(selector.shortest_prefix(floor, kByCount, options.top_k).last);
  if (options.top_p < 1.f) {
    const uint32_t total =
        follows_top_k(options) ? selector.mass_of(kept.prefix.last, kept.scale) : units(mass, kept.scale);
    kept.prefix = selector.shortest_prefix(kept.prefix.last, kept.scale, top_p_target(options, total));
  }
  kept.limit_to(min_p_floor(row));
  return kept;
}

// Finds the mass, in finer units if little has stayed.
template <class Selector>
KERNRT_HD void weigh_kept(Selector& selector, int32_t vocabulary, Kept& kept) {
  constexpr uint32_t kFineEnough = 1 << 27;
  for (uint32_t& mass = kept.prefix.mass; mass < kFineEnough;) {
    if (mass > 0) {
      // Each token may have lost half a unit.
      const float finer = scale_for((mass + 0.5f * vocabulary) / kept.scale);
      if (finer <= kept.scale) return;
      kept.scale = finer;
    }
    mass = selector.mass_of(kept.prefix.last, kept.scale);
    if (mass == 0) return;
  }
}

template <class Selector>
KERNRT_HD Rank draw_kept(Selector& selector, int32_t vocabulary, Kept kept, double share) {
  weigh_kept(selector, vocabulary, kept);
  const uint32_t mass = kept.prefix.mass, before = lesser(static_cast<uint32_t>(share * mass), mass - 1);
  return selector.shortest_prefix(kept.prefix.last, kept.scale, before + 1).last;
}

// Returns whether it does. Where logits are the result, those of +inf are filtered as any others are.
KERNRT_HD bool keep_first_if_certain(const FilterParams& params, Distribution& row) {
  const bool keeps_first = params.gives_logits ? row.options.temperature == 0.f : row.is_certain();
  if (keeps_first) row.options = {row.options.temperature, 1.f, 0.f, 1, false};
  return keeps_first;
}

KERNRT_HD Cutoff cutoff_without_filters(const FilterParams& params, const Distribution& row) {
  const float factor = !row.options.are_valid() ? NAN
                       : params.gives_logits    ? 1.f
                       : row.is_empty()         ? 0.f
                                                : 1.f / row.total.mass;
  return {row.last_rank(), row.total.top, factor};
}

template <class Selector>
KERNRT_HD Cutoff find_cutoff(Selector& selector, const FilterParams& params, const Distribution& row,
                             Rank floor) {
  Kept kept = apply_filters(selector, row, floor);
  if (params.gives_logits) return {kept.prefix.last, row.total.top, 1.f};
  weigh_kept(selector, params.input.shape.vocabulary, kept);
  return {kept.prefix.last, row.total.top, kept.scale / kept.prefix.mass};
}

}  // namespace kernrt::sampling
