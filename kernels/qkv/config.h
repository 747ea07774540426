// How a head's channels are dealt to lanes, and the heads to CTAs.
#pragma once

#include "kernels/common/row_tiling.h"
#include "kernels/qkv/params.h"

namespace kernrt::qkv {

inline constexpr int kMaxCtaThreads = kMaxDim / 2;
inline constexpr int kMaxHeadsPerGroup = 2;

// The channels of one pack. It is empty if `count` is not positive, and full if that is a pack or more.
struct Span {
  int start, count;
};

// Each lane holds two packs. The first lanes have one from each half of the channels that rotate, so that
// partners meet in a thread, and the next lanes have one from each half of the others.
struct HeadSplit {
  int dim, rotary_dim;
  int half;  // where the second packs of the rotating lanes begin
  int rotating_lanes, passing_lanes;

  HeadSplit(int dim, int pairs, bool interleave, int pack)
      : dim(dim),
        rotary_dim(2 * pairs),
        half(interleave ? round_up(pairs, 2) : pairs),  // interleaved partners share a pack
        rotating_lanes(ceil_div(half, pack)),
        passing_lanes(ceil_div(dim - rotary_dim, 2 * pack)) {}

  int lanes() const { return rotating_lanes + passing_lanes; }

  KERNRT_HD Span span(int lane, bool is_second, int pack) const {
    if (lane < rotating_lanes) {
      const int start = lane * pack + (is_second ? half : 0);
      return {start, (is_second ? rotary_dim : half) - start};
    }
    const int middle = rotary_dim + passing_lanes * pack;
    const int start = (lane - rotating_lanes) * pack + (is_second ? middle : rotary_dim);
    return {start, (is_second ? dim : lesser(middle, dim)) - start};
  }
};

// A group of lanes takes neighbouring heads of q, of k or of v. Groups are numbered through the three.
struct Config {
  HeadSplit rotated, values;
  int access;           // elements in one load or store: a pack, 4 or 1
  int lanes;            // of a group: a power of two that the batch and the alignment leave as it is
  int heads_per_group;  // 1 or kMaxHeadsPerGroup
  int q_groups, kv_groups;
  int groups_per_cta, tiles;
};

inline Config choose(const Params& params, const Gpu& gpu) {
  // With little work, latency counts, and it is spread thin. Otherwise instructions do: a thread's addresses,
  // weights and angles serve several heads, and a CTA's angles a whole token.
  constexpr int kLittleWorkThreadsPerSm = 512, kCtaThreadsForLittleWork = 128, kCtaThreads = 256;
  const cache::Shape& shape = params.append.shape;
  const int pack = pack_size(shape.dtype, true), pairs = params.angles.pairs;
  Config config{.rotated = HeadSplit(shape.k_dim, pairs, params.angles.interleave, pack),
                .values = HeadSplit(shape.v_dim, 0, false, pack)};
  const int offsets = params.alignment | config.rotated.half | config.rotated.rotary_dim;
  config.access = offsets % pack == 0 ? pack : offsets % 4 == 0 ? 4 : 1;
  const int lanes = config.lanes =
      static_cast<int>(std::bit_ceil<unsigned>(greater(config.rotated.lanes(), config.values.lanes())));

  const int64_t heads = int64_t{shape.tokens} * (params.q_heads + 2 * shape.heads);
  const bool is_little_work = heads <= gpu.sm_count * kLittleWorkThreadsPerSm / lanes;
  config.heads_per_group = is_little_work || config.access == 1 ? 1 : kMaxHeadsPerGroup;
  config.q_groups = ceil_div(params.q_heads, config.heads_per_group);
  config.kv_groups = ceil_div(shape.heads, config.heads_per_group);

  const int groups = config.q_groups + 2 * config.kv_groups;
  const int most_groups = greater((is_little_work ? kCtaThreadsForLittleWork : kCtaThreads) / lanes, 1);
  const int even_share = ceil_div(groups, greater(ceil_div(groups, most_groups), 1));
  config.groups_per_cta = round_up(greater(even_share * lanes, pairs), greater(lanes, 32)) / lanes;
  config.tiles = ceil_div(groups, config.groups_per_cta);
  return config;
}

}  // namespace kernrt::qkv
