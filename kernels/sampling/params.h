// Sampling and its filters: exact, and without a sort. docs/sampling.md has the definitions.
//
// A first pass reads each row once, and leaves a summary of each slice of it. The rest works from those, and
// reads again only the slices that matter. Sums of floats have a fixed order, within a slice and over the
// summaries. All others are of integers, so no division of the work can change a result.
#pragma once

#include <cmath>

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/random.h"

namespace kernrt::sampling {

inline constexpr int32_t kNoToken = -1;
inline constexpr int64_t kMaxVocabulary = 1 << 30;
inline constexpr float kMaxTemperature = 1e30f;

// A slice is what a warp reads at once, and a block is one lane's part of it: 8 runs of 4 tokens.
inline constexpr int kSliceTokens = 1024, kSliceBlocks = 32, kBlockTokens = kSliceTokens / kSliceBlocks;
inline constexpr int kRunTokens = 4, kRunStride = kSliceBlocks * kRunTokens;

KERNRT_HD int32_t token_of(int32_t slice, int32_t block, int32_t at) {
  return slice * kSliceTokens + at / kRunTokens * kRunStride + block * kRunTokens + at % kRunTokens;
}

struct Shape {
  int32_t rows, vocabulary;  // the rows are those of the results
  DType dtype;
  bool aligned;  // every row starts on a multiple of a run's bytes
  bool of_probs;

  KERNRT_HD int32_t slices() const { return greater(1, ceil_div(vocabulary, kSliceTokens)); }
};

// Of one row.
struct Options {
  float temperature, top_p, min_p;
  int32_t top_k;  // 0 for none
  bool joint;

  KERNRT_HD static bool is_temperature(float value) { return value >= 0.f && value <= kMaxTemperature; }
  KERNRT_HD static bool is_share(float value) { return value >= 0.f && value <= 1.f; }

  KERNRT_HD bool are_valid() const {
    return is_temperature(temperature) && is_share(top_p) && is_share(min_p);
  }
  KERNRT_HD bool filter() const { return top_k > 0 || top_p < 1.f || min_p > 0.f; }
};

// The scalar holds where the array is empty.
struct FloatOption {
  float scalar;
  DType dtype;
  Rows array;

  // `read` is the device's way to load a float of any dtype.
  template <class Read>
  KERNRT_HD float of(int32_t row, Read read) const {
    return array ? read(array.at<const void>(row), 0, dtype) : scalar;
  }
};

struct alignas(16) Summary {
  float top;
  float mass;                // the sum of the weights, where `top` has weight 1
  float bottom = -INFINITY;  // no candidate is under it
  int32_t token = kNoToken;  // what a draw from this slice gives, if the first pass draws
};

// What all the ops read, and the summaries of it.
struct Input {
  Shape shape;
  int32_t source_rows;
  bool joint;
  // Results on one source row share its summaries, if they share a temperature too.
  bool summarises_sources;
  int64_t top_k;
  Summary* summaries;
  float* block_tops;  // where the GPU may filter
  Rows values;
  IntegerRows indices, top_ks;
  FloatOption temperature, top_p, min_p;

  KERNRT_HD int32_t summarised_rows() const { return summarises_sources ? source_rows : shape.rows; }
  KERNRT_HD int64_t first_slice(int32_t row, int32_t source) const {
    return int64_t{summarises_sources ? source : row} * shape.slices();
  }

  // -1 for padding, and for a bad index.
  KERNRT_HD int32_t source_of(int32_t row) const {
    const int64_t source = indices.rows ? indices[row] : row;
    return source >= 0 && source < source_rows ? static_cast<int32_t>(source) : -1;
  }

  KERNRT_HD int32_t count_kept(int64_t k) const {
    return k > 0 && k < shape.vocabulary ? static_cast<int32_t>(k) : 0;
  }

  template <class Read>
  KERNRT_HD Options options_of(int32_t row, Read read) const {
    return {temperature.of(row, read), top_p.of(row, read), min_p.of(row, read),
            count_kept(top_ks.rows ? top_ks[row] : top_k), joint};
  }
};

struct SampleParams {
  Input input;
  Seeds seeds;
  Rows tokens, logprobs;  // the second may be empty
};

// A token's place in the order of a row: by value, and then the lower id. The first has the greatest rank.
using Rank = uint64_t;

// What a row's filters come to.
struct alignas(16) Cutoff {
  Rank last;          // that stays
  float top, factor;  // from weights to probabilities. NaN for a row of bad options
};

// Writes the tokens that stay: their probabilities among zeros, or their logits among -inf.
struct FilterParams {
  Input input;
  bool gives_logits;
  DType out_dtype;
  bool out_aligned;
  Cutoff* cutoffs;  // the GPU's scratch, where no row is filtered
  Rows out;
};

struct TopKParams {
  Input input;
  int32_t k;
  Rank* ranks;  // scratch, k for each row
  Rows values, ids;
};

void run_cpu(const SampleParams& params);
void run_cuda(const SampleParams& params, const Stream& stream);

void run_cpu(const FilterParams& params);
void run_cuda(const FilterParams& params, const Stream& stream);

void run_cpu(const TopKParams& params);
void run_cuda(const TopKParams& params, const Stream& stream);

}  // namespace kernrt::sampling
