// What one warp does with a row's slices and their summaries.
#pragma once

#include "kernels/common/async_copy.cuh"
#include "kernels/common/convert.cuh"
#include "kernels/common/row_tiling.cuh"
#include "kernels/sampling/config.h"
#include "kernels/sampling/distribution.h"

namespace kernrt::sampling {

// Fills the input's summaries and block_tops. With `seeds`, it also draws each row's first proposal from each
// slice.
void launch_summarise(const Input& input, const Stream& stream, const Seeds* seeds = nullptr);

// For a kernel that follows the summaries directly. Their launch lets it start only once all earlier work is
// complete, so after this it may read its inputs, though not the summaries, without waiting.
__device__ __forceinline__ void see_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

struct LoadFloat {
  __device__ float operator()(const void* array, int64_t index, DType dtype) const {
    return load_float(array, index, dtype);
  }
};

__device__ __forceinline__ float greatest_in_warp(float value) {
  return value_with(__reduce_max_sync(kAllLanes, key_of(value)));
}

__device__ __forceinline__ float least_in_warp(float value) {
  return value_with(__reduce_min_sync(kAllLanes, key_of(value)));
}

template <class T>
__device__ __forceinline__ T sum_through_lane(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

// The dtype is a run-time value: one branch serves a whole block.
class RowValues {
 public:
  __device__ RowValues(const Shape& shape, const char* data) : shape_(shape), data_(data) {}

  __device__ float operator[](int32_t token) const {
    return token < shape_.vocabulary ? load_float(data_, token, shape_.dtype) : -INFINITY;
  }

  // Into L2. A whole warp calls it.
  __device__ void prefetch_slice(int32_t slice) const {
    const int32_t token = slice * kSliceTokens + lane_id() * kBlockTokens;
    if (token < shape_.vocabulary) prefetch(data_ + int64_t{token} * size_of(shape_.dtype));
  }

  // Runs that are kRunStride apart.
  template <int kCount>
  __device__ __forceinline__ void load(int32_t first, float (&values)[kCount]) const {
    if (shape_.dtype == DType::kFloat32) return load_as<float>(first, values);
    if (shape_.dtype == DType::kBFloat16) return load_as<BFloat16>(first, values);
    load_as<Half>(first, values);
  }

 private:
  template <class T, int kCount>
  __device__ __forceinline__ void load_as(int32_t first, float (&values)[kCount]) const {
    const T* source = reinterpret_cast<const T*>(data_) + first;
    const int32_t last = shape_.vocabulary - 1 - first;
    auto load_runs = [&](auto exists) {
      using Words = std::conditional_t<sizeof(T) == 4, uint4, uint2>;
      Words words[kCount / kRunTokens] = {};
#pragma unroll
      for (int run = 0; run < kCount / kRunTokens; ++run) {
        if (exists(run)) words[run] = *reinterpret_cast<const Words*>(source + run * kRunStride);
      }
#pragma unroll
      for (int at = 0; at < kCount; ++at) {
        T run[kRunTokens];
        memcpy(run, &words[at / kRunTokens], sizeof run);
        values[at] = exists(at / kRunTokens) ? to_float(run[at % kRunTokens]) : -INFINITY;
      }
    };
    if (shape_.aligned && token_of(0, 0, kCount - 1) <= last) return load_runs([](int) { return true; });
    // Every pass waits for the last slice.
    if (shape_.aligned && shape_.vocabulary % kRunTokens == 0)
      return load_runs([&](int run) { return run * kRunStride <= last; });
    // Clamped rather than skipped, so that no load waits for the one before.
    T elements[kCount] = {};
    if (last >= 0) {
#pragma unroll
      for (int at = 0; at < kCount; ++at) elements[at] = source[lesser(token_of(0, 0, at), last)];
    }
#pragma unroll
    for (int at = 0; at < kCount; ++at)
      values[at] = token_of(0, 0, at) <= last ? to_float(elements[at]) : -INFINITY;
  }

  const Shape& shape_;
  const char* data_;
};

// For a pass after the first: L2 may still hold the last rows.
__device__ __forceinline__ int32_t latest_row_first(const Shape& shape) {
  return shape.rows - 1 - this_row();
}

// A mass in each lane, and their running sum.
struct LaneMasses {
  float own, through, total;

  LaneMasses() = default;
  __device__ explicit LaneMasses(float mass)
      : own(mass), through(sum_through_lane(mass)), total(__shfl_sync(kAllLanes, through, kWarpSize - 1)) {}

  // Where the sum passes a share of the total. If rounding leaves no such lane, the heaviest.
  __device__ __forceinline__ int lane_at(float share) const {
    uint32_t lanes = __ballot_sync(kAllLanes, through > share * total && own > 0.f);
    if (lanes == 0) lanes = __ballot_sync(kAllLanes, own == greatest_in_warp(own));
    return __ffs(lanes) - 1;
  }
};

// The weights of one slice. A whole warp makes it and calls its functions.
class WeighedSlice {
 public:
  __device__ __forceinline__ WeighedSlice(const float (&block)[kBlockTokens], const Weigher& weigher) {
    weigher.with_form([&](auto weigh) {
#pragma unroll
      for (int at = 0; at < kBlockTokens; ++at)
        sums_[at] = at == 0 ? weigh(block[0]) : __fadd_rn(sums_[at - 1], weigh(block[at]));
    });
    blocks_ = LaneMasses(sums_[kBlockTokens - 1]);
  }

  __device__ float mass() const { return blocks_.total; }

  __device__ __forceinline__ int32_t draw(int32_t slice, const Shares& shares) const {
    const float target = shares.token * blocks_.own;
    float passed[2] = {};
#pragma unroll
    for (int at = 0; at < kBlockTokens - 1; ++at) passed[at % 2] += sums_[at] <= target ? 1.f : 0.f;
    const int32_t own =
        token_of(slice, lane_id(), static_cast<uint32_t>(passed[0] + passed[1]) % kBlockTokens);
    return __shfl_sync(kAllLanes, own, blocks_.lane_at(shares.block));
  }

 private:
  float sums_[kBlockTokens];
  LaneMasses blocks_;
};

// The lowest token of a slice that has this value.
__device__ __forceinline__ int32_t first_equal(int32_t slice, const float (&block)[kBlockTokens],
                                               float value) {
  int32_t offset = kSliceTokens;
#pragma unroll
  for (int at = kBlockTokens - 1; at >= 0; --at) {
    if (block[at] == value) offset = token_of(0, 0, at);
  }
  return __reduce_min_sync(kAllLanes, token_of(slice, lane_id(), 0) + offset);
}

// Stores the summary, and the blocks' maxima if the input has room for them.
template <bool kDraws>
__device__ __forceinline__ void summarise_slice(const Input& input, int64_t first_slice, int32_t slice,
                                                const float (&block)[kBlockTokens], float temperature,
                                                const Weigher& weigher, const RandomBits& random = {}) {
  float tops[2] = {block[0], block[1]};
#pragma unroll
  for (int at = 2; at < kBlockTokens; ++at) tops[at % 2] = fmaxf(tops[at % 2], block[at]);
  const float greatest = fmaxf(tops[0], tops[1]);
  const float block_top = greatest >= least_candidate(input.shape.of_probs) ? greatest : -INFINITY;
  Summary summary{greatest_in_warp(block_top)};
  const int64_t index = first_slice + slice;
  if (!kDraws && input.block_tops != nullptr) {
    input.block_tops[index * kSliceBlocks + lane_id()] = block_top;
    // A nearly flat row would otherwise crowd into a few of a selection's bins.
    float bottom = INFINITY;
#pragma unroll
    for (float value : block)
      bottom = fminf(bottom, fmaf(value, 0.f, value));  // an infinity becomes NaN, and drops out
    summary.bottom = least_in_warp(bottom);
  }
  const bool is_certain = temperature == 0.f || summary.top == INFINITY;
  if (kDraws && is_certain) summary.token = first_equal(slice, block, summary.top);
  const WeighedSlice weighed(block, weigher.under(summary.top));
  if (kDraws && !is_certain) summary.token = weighed.draw(slice, {random, 0});
  summary.mass = weighed.mass();
  if (lane_id() == 0) input.summaries[index] = summary;
}

// A row and its summaries, of which each lane takes every 32nd. A whole warp makes it and calls its
// functions.
class Row {
 public:
  // Reads no summary.
  __device__ Row(const Input& input, int32_t row, int32_t source)
      : shape(input.shape),
        values(shape, input.values.at<const char>(source)),
        summaries(input.summaries + input.first_slice(row, source)),
        distribution(shape, input.options_of(row, LoadFloat{})) {}

  // Comes before the rest.
  __device__ __forceinline__ void add_up_summaries() {
    float top = -INFINITY, bottom = INFINITY, least = INFINITY, mass = 0.f;
    for_own_slices([&](int slice, const Summary& summary) {
      if (slice < shape.slices() - 1) least = fminf(least, summary.top);
      top = fmaxf(top, summary.top);
      bottom = fminf(bottom, summary.bottom);
    });
    distribution.set_top(greatest_in_warp(top));
    distribution.total.bottom = least_in_warp(bottom);
    least_top = least_in_warp(least);
    for_own_masses([&](int, float added) { mass = __fadd_rn(mass, added); });
    lanes_ = LaneMasses(mass);
    distribution.total.mass = lanes_.total;
  }

  // The first that holds the greatest value.
  __device__ __forceinline__ int32_t top_slice() const {
    int32_t first = INT32_MAX;
    for_own_slices([&](int slice, const Summary& summary) {
      if (summary.top == distribution.total.top) first = lesser(first, slice);
    });
    return __reduce_min_sync(kAllLanes, first);
  }

  __device__ __forceinline__ int32_t first_token() const {
    const int32_t slice = top_slice();
    float block[kBlockTokens];
    values.load(token_of(slice, lane_id(), 0), block);
    return first_equal(slice, block, distribution.total.top);
  }

  __device__ __forceinline__ int32_t draw_slice(const Shares& shares) const {
    float rest = shares.slice * lanes_.total - (lanes_.through - lanes_.own), most = 0.f;
    int32_t drawn = INT32_MAX, heaviest = 0;
    for_own_masses([&](int slice, float mass) {
      if (mass > 0.f && mass > rest) drawn = lesser(drawn, slice);
      if (mass > most) heaviest = slice, most = mass;
      rest -= mass;
    });
    return __shfl_sync(kAllLanes, drawn == INT32_MAX ? heaviest : drawn, lanes_.lane_at(shares.slice));
  }

  // Leaves this lane's part of the token's slice in `block`.
  __device__ __forceinline__ int32_t draw(const Shares& shares, float (&block)[kBlockTokens]) const {
    const int32_t slice = draw_slice(shares);
    values.load(token_of(slice, lane_id(), 0), block);
    return WeighedSlice(block, distribution.weigher.under(summaries[slice].top)).draw(slice, shares);
  }

  // Of the slices from `first` on that reach `floor`.
  __device__ __forceinline__ float mass_from(int first, float floor) const {
    float mass = 0.f;
    for_own_slices([&](int slice, const Summary& summary) {
      if (slice >= first && summary.top >= floor) mass += summary.mass * distribution.weigher(summary.top);
    });
    return LaneMasses(mass).total;
  }

  // Calls `body(slice, summary)` in rising order. It may also get empty summaries beyond the row.
  template <class Body>
  __device__ __forceinline__ void for_own_slices(Body body) const {
    constexpr int kAtOnce = 4;
    const int slices = shape.slices();
#pragma unroll 1
    for (int done = 0; done < slices; done += kAtOnce * kWarpSize) {
      auto slice_at = [&](int at) { return done + at * kWarpSize + lane_id(); };
      float4 words[kAtOnce];
#pragma unroll
      for (int at = 0; at < kAtOnce; ++at) {
        words[at] = {-INFINITY, 0.f, INFINITY};
        if (slice_at(at) < slices) words[at] = reinterpret_cast<const float4*>(summaries)[slice_at(at)];
      }
#pragma unroll
      for (int at = 0; at < kAtOnce; ++at) body(slice_at(at), Summary{words[at].x, words[at].y, words[at].z});
    }
  }

  const Shape& shape;
  const RowValues values;
  const Summary* const summaries;
  Distribution distribution;
  // Each warp has this many of its slices in shared memory. See Team.
  int stashed_slices = 0;
  float least_top;  // of all slices but the last, which may be short

 private:
  template <class Body>
  __device__ __forceinline__ void for_own_masses(Body body) const {
    distribution.weigher.with_form([&](auto weigh) {
      for_own_slices([&](int slice, const Summary& summary) {
        body(slice, __fmul_rn(summary.mass, weigh(summary.top)));
      });
    });
  }

  LaneMasses lanes_;
};

}  // namespace kernrt::sampling
