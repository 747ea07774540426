// One row on the CPU: its summaries, draws from them, and a selector (see filters.h).
#pragma once

#include <algorithm>
#include <span>

#include "kernels/common/cpu_rows.h"
#include "kernels/sampling/filters.h"

namespace kernrt::sampling {

// Slices are widened to fp32 as they are read, so that little else depends on the dtype.
class CpuValues {
 public:
  using Slice = float[kSliceTokens];

  CpuValues(const Input& input, int32_t source)
      : shape_(input.shape), data_(input.values.at<const void>(source)) {}

  // Returns its length in whole vectors. Their lanes beyond the row are -inf.
  int load(int32_t slice, Slice& values) const {
    const int count = lesser(kSliceTokens, shape_.vocabulary - slice * kSliceTokens);
    const float least = least_candidate(shape_.of_probs);
    dispatch_float(shape_.dtype, [&]<class T>() {
      simd::vectorised([&] {
        simd::for_each_vector(count, [&](int64_t start, int lanes) {
          const simd::Floats loaded =
              simd::load(static_cast<const T*>(data_) + slice * kSliceTokens + start, lanes, -INFINITY);
          simd::store(values + start, loaded >= least ? loaded : -INFINITY);
        });
      });
    });
    return round_up(count, simd::kLanes);
  }

 private:
  const Shape& shape_;
  const void* data_;
};

// Replaces `count` values, in whole vectors, by their weights.
void weigh_values(const Shape& shape, float temperature, float top, float* values, int count);

// Fills the input's summaries.
void summarise(const Input& input);

class CpuRow {
 public:
  CpuRow(const Input& input, int32_t row, int32_t source);

  // The first of the greatest.
  Rank first() const;
  Rank draw(const Shares& shares) const;
  // No later token plays a part in the filters.
  Rank floor() const;

  // Calls `body(rank, value)` for each token from `last` to `first`.
  template <class Body>
  void for_each_within(Rank last, Rank first, Body body) const {
    const Ranking& ranking = distribution.ranking;
    const float low = ranking.value_of(last), high = ranking.value_of(first);
    CpuValues::Slice loaded;
    for (int32_t slice = 0; slice < std::ssize(summaries); ++slice) {
      if (summaries[slice].top < low) continue;
      const int count = values.load(slice, loaded);
      // Without a branch, which a fifth of the tokens would mislead.
      uint16_t hits[kSliceTokens];
      int found = 0;
      for (int at = 0; at < count; ++at) {
        hits[found] = static_cast<uint16_t>(at);
        found += (loaded[at] >= low) & (loaded[at] <= high);
      }
      for (const int at : std::span(hits, found)) {
        const Rank rank = ranking.of(loaded[at], slice * kSliceTokens + at);
        if (rank >= last && rank <= first) body(rank, loaded[at]);
      }
    }
  }

  const Shape& shape;
  const CpuValues values;
  const std::span<const Summary> summaries;
  Distribution distribution;
};

// It lists the tokens above its floor if they are few, and else those of each selection's second pass.
class CpuSelector {
 public:
  CpuSelector(const CpuRow& row, Rank floor);

  Prefix shortest_prefix(Rank last, float scale, uint32_t target);
  uint32_t mass_of(Rank last, float scale) const;

 private:
  static constexpr int kListTokens = 4096;

  template <class Body>
  void for_each_within(bool listed, Rank last, Rank first, Body body) const;
  void append(Rank rank) {
    if (count_++ < kListTokens) list_[count_ - 1] = rank;
  }

  const CpuRow& row_;
  bool lists_all_ = false;
  int32_t count_ = 0;
  Rank list_[kListTokens];
};

}  // namespace kernrt::sampling
