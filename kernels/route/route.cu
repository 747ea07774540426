// A warp routes a token. Lane l holds experts l, l + 32, ..., one in each of its `kSlots` slots.
#include "kernels/common/approximate.cuh"
#include "kernels/common/convert.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/moe/layer.h"
#include "kernels/route/ranking.h"

namespace kernrt::route {
namespace {

constexpr int kWarps = 4;  // one for each of an SM's schedulers
constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ int expert_in(int slot) { return slot * kWarpSize + lane_id(); }

// Lanes that scan groups of 32 side by side would otherwise meet in the same banks.
__host__ __device__ constexpr int skewed(int expert) { return expert + expert / kWarpSize * 4; }

// What a warp's lanes tell each other.
template <int kSlots>
struct Board {
  static constexpr int kExperts = kSlots * kWarpSize;
  float scores[kExperts];
  Key biased_keys[skewed(kExperts)];
  Key group_keys[kExperts / 2];
  bool keeps_group[kExperts / 2];
  int16_t chosen[kExperts];
};

// Loading is apart from converting, so that the logits and the bias take one trip to memory between them.
template <int kSlots>
struct StoredRow {
  uint32_t bits[kSlots] = {};
  DType dtype;

  __device__ __forceinline__ StoredRow(const void* row, DType dtype, int experts) : dtype(dtype) {
    if (dtype == DType::kFloat32) {
      load(static_cast<const uint32_t*>(row), experts);
    } else {
      load(static_cast<const uint16_t*>(row), experts);
    }
  }

  template <class Bits>
  __device__ __forceinline__ void load(const Bits* row, int experts) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (expert_in(slot) < experts) bits[slot] = row[expert_in(slot)];
    }
  }

  __device__ __forceinline__ float operator[](int slot) const {
    const float half = to_float(Half{static_cast<uint16_t>(bits[slot])});
    const float other = __uint_as_float(bits[slot] << (dtype == DType::kBFloat16 ? 16 : 0));
    return dtype == DType::kFloat16 ? half : other;
  }
};

template <int kSlots>
__device__ __forceinline__ void softmax(const float (&logits)[kSlots], float (&scores)[kSlots]) {
  float maximum = logits[0], sum = 0.f;
#pragma unroll
  for (float logit : logits) maximum = fmaxf(maximum, logit);
  maximum = sampling::value_with(__reduce_max_sync(kAllLanes, key_of(maximum)));
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    scores[slot] = approximate_exp2((logits[slot] - maximum) * kLog2E);
    sum += scores[slot];
  }
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  const float reciprocal = approximate_reciprocal(sum);
#pragma unroll
  for (float& score : scores) score = __fmul_rn(score, reciprocal);  // not fused with adding the bias
}

// From the board's biased keys. A group is scanned by as many lanes as there are for each, a power of two.
template <int kSlots>
__device__ __forceinline__ void find_best_groups(const Groups& groups, Board<kSlots>& board) {
  const int size = groups.size.value();
  const int lane_bits = greater(__clz(groups.count - 1) - __clz(kWarpSize - 1), 0);
  const int lanes = 1 << lane_bits, part = lane_id() & (lanes - 1);
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < groups.count; first += kWarpSize >> lane_bits) {
    const int group = first + (lane_id() >> lane_bits);
    const int end = group < groups.count ? (group + 1) * size : 0;
    TwoBest best;
#pragma unroll 4
    for (int expert = group * size + part; expert < end; expert += lanes)
      best.add(board.biased_keys[skewed(expert)]);
#pragma unroll 1
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      const TwoBest other{__shfl_xor_sync(kAllLanes, best.first, distance),
                          __shfl_xor_sync(kAllLanes, best.second, distance)};
      best.add(other.first);
      best.add(other.second);
    }
    if (group < groups.count && part == 0) board.group_keys[group] = best.group_key();
  }
  __syncwarp();
#pragma unroll 1
  for (int group = lane_id(); group < groups.count; group += kWarpSize)
    board.keeps_group[group] = is_kept(groups, board.group_keys, group);
  __syncwarp();
}

// Tells every lane the best candidate, which then is one no more.
template <int kSlots>
__device__ __forceinline__ int take_best(Key (&keys)[kSlots]) {
  Key own_key = keys[0];
#pragma unroll
  for (Key key : keys) own_key = greater(own_key, key);
  const Key best_key = __reduce_max_sync(kAllLanes, own_key);
  // The lane looks for its own best, and not the warp's, so as not to wait for the reduction.
  int own = expert_in(kSlots - 1);
#pragma unroll
  for (int slot = kSlots - 2; slot >= 0; --slot) own = keys[slot] == own_key ? expert_in(slot) : own;
  const int best = __reduce_min_sync(kAllLanes, own_key == best_key ? own : moe::kMaxExperts);
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) keys[slot] = expert_in(slot) == best ? kNoCandidate : keys[slot];
  return best;
}

template <int kSlots>
__global__ void __launch_bounds__(kWarps* kWarpSize) route(const __grid_constant__ Params params) {
  __shared__ Board<kSlots> boards[kWarps];
  const int warp = warp_id();
  Board<kSlots>& board = boards[warp];
  const uint32_t token = blockIdx.x * kWarps + warp;
  const void* row = params.logits.at<void>(token);
  float* weights = params.weights.at<float>(token);
  int32_t* ids = params.ids.at<int32_t>(token);
  wait_for_predecessor();
  if (token >= params.tokens) return;

  const StoredRow<kSlots> stored(row, params.dtype, params.experts);
  const StoredRow<kSlots> bias(params.bias, params.bias_dtype, params.bias ? params.experts : 0);
  float logits[kSlots], scores[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    logits[slot] = stored[slot];
    if (expert_in(slot) >= params.experts) logits[slot] = -INFINITY;
  }
  if (params.scoring == Scoring::kSoftmax) {
    softmax(logits, scores);
  } else {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      scores[slot] = approximate_reciprocal(1.f + approximate_exp2(logits[slot] * -kLog2E));
  }

  Key keys[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    board.scores[expert_in(slot)] = scores[slot];
    const Key key = expert_key(params, logits[slot], scores[slot] + bias[slot]);
    keys[slot] = expert_in(slot) < params.experts ? key : kNoCandidate;
  }
  if (params.groups.narrow_the_choice()) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      board.biased_keys[skewed(expert_in(slot))] = key_of(scores[slot] + bias[slot]);
    find_best_groups(params.groups, board);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int group = params.groups.size.quotient(lesser(expert_in(slot), params.experts - 1));
      if (!board.keeps_group[group]) keys[slot] = kNoCandidate;
    }
  }
  __syncwarp();

  float sum = 0.f, latest = 0.f;  // a score is added a round late, by when it has arrived
#pragma unroll 1
  for (int choice = 0; choice < params.top_k; ++choice) {
    const int best = take_best(keys);
    sum += latest;
    latest = board.scores[best];
    if (lane_id() == 0) board.chosen[choice] = static_cast<int16_t>(best);
  }
  sum += latest;
  __syncwarp();
#pragma unroll 1
  for (int choice = lane_id(); choice < params.top_k; choice += kWarpSize) {
    const int expert = board.chosen[choice];
    ids[choice] = expert;
    weights[choice] = weight_of(params, board.scores[expert], sum);
  }
}

template <int kSlots>
void launch_with_enough_slots(const Params& params, const Stream& stream) {
  if constexpr (kSlots * kWarpSize < moe::kMaxExperts) {
    if (params.experts > kSlots * kWarpSize) return launch_with_enough_slots<2 * kSlots>(params, stream);
  }
  const unsigned ctas = ceil_div(static_cast<unsigned>(params.tokens), kWarps);
  launch<route<kSlots>>({.grid = ctas, .block = kWarps * kWarpSize}, stream, params);
}

}  // namespace

void run_cuda(const Params& params, const Stream& stream) { launch_with_enough_slots<1>(params, stream); }

}  // namespace kernrt::route
