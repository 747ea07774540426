// What one warp does with a row's slices and their summaries.
#pragma once

#include "kernels/common/convert.cuh"
#include "kernels/common/row_tiling.cuh"
#include "kernels/sampling/config.h"
#include "kernels/sampling/distribution.h"

namespace kernrt::sampling {

// Fills the input's summaries and block_tops.
void launch_summarise(const Input& input, const Stream& stream);

struct LoadFloat {
  __device__ float operator()(const void* array, int64_t index, DType dtype) const {
    return load_float(array, index, dtype);
  }
};

__device__ __forceinline__ float greatest_in_warp(float value) {
  return value_with(__reduce_max_sync(kAllLanes, key_of(value)));
}

__device__ __forceinline__ float sum_in_warp(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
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
  __device__ RowValues(const Input& input, int32_t source)
      : shape_(input.shape), data_(input.values.at<const char>(source)) {}

  __device__ float operator[](int32_t token) const {
    return candidate(token < shape_.vocabulary ? load_float(data_, token, shape_.dtype) : -INFINITY);
  }

  // Runs that are kRunStride apart.
  template <int kCount>
  __device__ __forceinline__ void load(int32_t first, float (&values)[kCount]) const {
    const bool whole = shape_.aligned && first + token_of(0, 0, kCount - 1) < shape_.vocabulary;
    if (shape_.dtype == DType::kFloat32) {
      load_as<float>(first, whole, values);
    } else if (shape_.dtype == DType::kBFloat16) {
      load_as<BFloat16>(first, whole, values);
    } else {
      load_as<Half>(first, whole, values);
    }
#pragma unroll
    for (float& value : values) value = candidate(value);
  }

 private:
  __device__ float candidate(float value) const {
    return value >= least_candidate(shape_.of_probs) ? value : -INFINITY;
  }

  template <class T, int kCount>
  __device__ __forceinline__ void load_as(int32_t first, bool whole, float (&values)[kCount]) const {
    struct alignas(kRunTokens * sizeof(T)) Run {
      T elements[kRunTokens];
    };
    const T* source = reinterpret_cast<const T*>(data_) + first;
    if (whole) {
      using Words = std::conditional_t<sizeof(T) == 4, uint4, uint2>;
      Words words[kCount / kRunTokens];
#pragma unroll
      for (int run = 0; run < kCount / kRunTokens; ++run)
        words[run] = *reinterpret_cast<const Words*>(source + run * kRunStride);
#pragma unroll
      for (int at = 0; at < kCount; ++at) {
        Run run;
        memcpy(&run, &words[at / kRunTokens], sizeof run);
        values[at] = to_float(run.elements[at % kRunTokens]);
      }
      return;
    }
    // Clamped rather than skipped, so that no load waits for the one before.
    const int32_t last = shape_.vocabulary - 1 - first;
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

// In an order that is the same everywhere.
template <class Term>
__device__ __forceinline__ float sum_over_block(Term term) {
  float chains[kRunTokens];
#pragma unroll
  for (int at = 0; at < kBlockTokens; ++at)
    chains[at % kRunTokens] = at < kRunTokens ? term(at) : __fadd_rn(chains[at % kRunTokens], term(at));
  return __fadd_rn(__fadd_rn(chains[0], chains[1]), __fadd_rn(chains[2], chains[3]));
}

__device__ __forceinline__ float mass_of_block(const float (&values)[kBlockTokens], const Weigher& weigher) {
  float mass;
  weigher.with_form([&](auto weigh) { mass = sum_over_block([&](int at) { return weigh(values[at]); }); });
  return mass;
}

// A row, its summaries, and their total. A whole warp makes it and calls its functions.
class Row {
 public:
  __device__ Row(const Input& input, int32_t row, int32_t source)
      : shape(input.shape),
        values(input, source),
        summaries(input.summaries + input.first_slice(row, source)),
        distribution(total_up(input.options_of(row, LoadFloat{}))) {}

  struct Draw {
    float value;
    int32_t token;
  };

  // The first of the greatest.
  __device__ __forceinline__ Draw first() const {
    const float top = distribution.total.top;
    int32_t slice = INT32_MAX, token = INT32_MAX;
    for (int at = lane_id(); at < shape.slices(); at += kWarpSize) {
      if (summaries[at].top == top) slice = lesser(slice, at);
    }
    slice = __reduce_min_sync(kAllLanes, slice);
    float block[kBlockTokens];
    values.load(token_of(slice, lane_id(), 0), block);
#pragma unroll
    for (int at = kBlockTokens - 1; at >= 0; --at) {
      if (block[at] == top) token = token_of(slice, lane_id(), at);
    }
    return {top, __reduce_min_sync(kAllLanes, token)};
  }

  // The token at which the mass passes a share of the total, going by slices, blocks and their tokens.
  // `ties_before` counts its equals of lower id in its slice.
  __device__ __forceinline__ Draw draw(double share, int32_t* ties_before = nullptr) const {
    const Weigher& weigher = distribution.weigher;
    double target = share * distribution.total.mass;
    int32_t slice = 0;
    for (int count = shape.slices(); count > 1;) {
      const int run = ceil_div(count, kWarpSize);
      const int skipped = run * pick_lane(mass_of_run(weigher, slice, run, count), target);
      slice += skipped;
      count = lesser(run, count - skipped);
    }
    float block[kBlockTokens];
    values.load(token_of(slice, lane_id(), 0), block);
    const int32_t own_token = token_of(slice, pick_lane(mass_of_block(block, weigher), target), lane_id());
    const float own_value = values[own_token];
    const int lane = pick_lane(weigher(own_value), target);
    const Draw drawn{__shfl_sync(kAllLanes, own_value, lane), __shfl_sync(kAllLanes, own_token, lane)};
    if (ties_before != nullptr) {
      int32_t ties = 0;
#pragma unroll
      for (int at = 0; at < kBlockTokens; ++at)
        ties += block[at] == drawn.value && token_of(slice, lane_id(), at) < drawn.token;
      *ties_before = __reduce_add_sync(kAllLanes, ties);
    }
    return drawn;
  }

  const Shape& shape;
  const RowValues values;
  const Summary* const summaries;
  Distribution distribution;

 private:
  __device__ __forceinline__ Distribution total_up(const Options& options) const {
    const int slices = shape.slices();
    float top = -INFINITY;
#pragma unroll 4
    for (int at = lane_id(); at < slices; at += kWarpSize) top = fmaxf(top, summaries[at].top);
    Distribution total(shape, options, {greatest_in_warp(top), 0.f});
    total.total.mass = sum_in_warp(mass_of_run(total.weigher, 0, ceil_div(slices, kWarpSize), slices));
    return total;
  }

  // Of this lane's `run` of the `count` slices from `first` on.
  __device__ __forceinline__ float mass_of_run(const Weigher& weigher, int first, int run, int count) const {
    float mass = 0.f;
#pragma unroll 4
    for (int at = lane_id() * run; at < lesser((lane_id() + 1) * run, count); ++at) {
      const Summary summary = summaries[first + at];
      mass = __fmaf_rn(summary.mass, weigher(summary.top), mass);
    }
    return mass;
  }

  // Takes the mass of the lanes before it off `target`. If rounding has left that beyond them all, the
  // heaviest.
  __device__ __forceinline__ static int pick_lane(float mass, double& target) {
    const double through = sum_through_lane(double{mass});
    uint32_t lanes = __ballot_sync(kAllLanes, through > target && mass > 0.f);
    if (lanes == 0) lanes = __ballot_sync(kAllLanes, mass == greatest_in_warp(mass));
    const int lane = __ffs(lanes) - 1;
    target -= __shfl_sync(kAllLanes, through - mass, lane);
    return lane;
  }
};

}  // namespace kernrt::sampling
