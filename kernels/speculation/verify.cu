// Verification against probabilities, in two kernels.
//
// `weigh` has several CTAs for a request. Each walks the drafts for itself, which spares a launch, and then
// its warps sum blocks of the one row that the walk ended on. `draw` has one CTA for a request. It picks a
// block by those sums, reads it again, and picks a token.
//
// A block is summed by one warp in an order that the dtype alone decides, so no result depends on the grid.
#include "kernels/common/pack.cuh"
#include "kernels/speculation/chain.h"
#include "kernels/speculation/config.h"
#include "kernels/speculation/cta.cuh"
#include "kernels/speculation/tree_walk.h"

namespace kernrt::speculation {
namespace {

constexpr int kWeighThreads = kWeighWarps * kWarpSize;
constexpr int kDrawThreads = 256, kDrawWarps = kDrawThreads / kWarpSize, kItemsPerThread = 4;
static_assert(kDrawThreads * kItemsPerThread == kBlockTokens && kMaxBlocks == kBlockTokens);

// One lane's tokens of a block, with zeros beyond the vocabulary.
template <class T>
struct LaneTokens {
  static constexpr int kCount = kBlockTokens / kWarpSize;
  static constexpr int kSize = kFullPack<T>, kPacks = kCount / kSize, kPackStride = kWarpSize * kSize;
  static_assert(kCount == 32, "a word has a bit for each");

  Pack<T> packs[kPacks];

  template <bool kIsWhole>
  __device__ __forceinline__ void load(const T* row, int block, const Shape& shape) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int start = block * kBlockTokens + lane_id() * kSize + pack * kPackStride;
      packs[pack] = kIsWhole ? Pack<T>::load(row + start)
                             : Pack<T>::load_up_to(row + start, shape.vocabulary - start, shape.aligned);
    }
  }

  __device__ __forceinline__ float operator[](int at) const {
    return Cta::probability(packs[at / kSize][at % kSize]);
  }

  __device__ __forceinline__ static uint32_t rejected_bits(const Verdict& verdict, int block) {
    uint32_t bits = 0;
#pragma unroll 1
    for (int at = 0; at < verdict.rejected_count; ++at) {
      const uint32_t token = verdict.rejected[at] - block * kBlockTokens;
      if (token < kBlockTokens && token / kSize % kWarpSize == lane_id()) {
        bits |= 1u << (token / kPackStride * kSize + token % kSize);
      }
    }
    return bits;
  }
};

template <class T, bool kSubtractsDraft>
__device__ __forceinline__ void weigh_blocks(const Verification& params, const Verdict& verdict, int request,
                                             Mass* masses) {
  const Shape& shape = params.shape;
  const T* target_row = params.target.row<T>(request, verdict.row);
  const T* draft_row = kSubtractsDraft ? params.draft.row<T>(request, verdict.row) : nullptr;
#pragma unroll 1
  for (int block = blockIdx.y * kWeighWarps + warp_id(); block < shape.blocks();
       block += gridDim.y * kWeighWarps) {
    LaneTokens<T> target, draft;
    if (shape.aligned && (block + 1) * kBlockTokens <= shape.vocabulary) {
      target.template load<true>(target_row, block, shape);
      if constexpr (kSubtractsDraft) draft.template load<true>(draft_row, block, shape);
    } else {
      target.template load<false>(target_row, block, shape);
      if constexpr (kSubtractsDraft) draft.template load<false>(draft_row, block, shape);
    }
    const uint32_t rejected = kSubtractsDraft ? 0 : LaneTokens<T>::rejected_bits(verdict, block);

    Mass mass{};
#pragma unroll
    for (int at = 0; at < LaneTokens<T>::kCount; ++at) {
      mass.whole += target[at];
      if constexpr (kSubtractsDraft) {
        mass.left += __saturatef(target[at] - draft[at]);
      } else if (!(rejected & 1u << at)) {
        mass.left += target[at];
      }
    }
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      mass.left += __shfl_xor_sync(kAllLanes, mass.left, distance);
      mass.whole += __shfl_xor_sync(kAllLanes, mass.whole, distance);
    }
    if (lane_id() == 0) masses[block] = mass;
  }
}

template <class T, class Params>
__global__ void __launch_bounds__(kWeighThreads)
    weigh(const __grid_constant__ Params params, const Scratch scratch) {
  const int request = blockIdx.x;
  // The last CTA of a request has the fewest blocks.
  const bool reports = blockIdx.y == gridDim.y - 1;
  const Cta cta;
  wait_for_predecessor();

  const Verdict verdict = walk<T>(cta, params, request, reports);
  if (reports) {
    int32_t* rejected = scratch.rejected + int64_t{request} * params.shape.nodes;
    cta.for_each(verdict.rejected_count, [&](int32_t at) { rejected[at] = verdict.rejected[at]; });
    if (cta.leads()) {
      scratch.verdicts[request] = {verdict.accepted, verdict.row, verdict.subtracts_draft,
                                   verdict.rejected_count, rejected};
    }
  }
  if (verdict.accepted == kNone) return;

  Mass* masses = scratch.masses + int64_t{request} * params.shape.blocks();
  if constexpr (std::is_same_v<Params, ChainParams>) {
    if (verdict.subtracts_draft) return weigh_blocks<T, true>(params, verdict, request, masses);
  }
  weigh_blocks<T, false>(params, verdict, request, masses);
}

// The last item of the CTA's that has weight and starts at or before `uniform` of their total, or kNone.
// However the sums round, the first with weight starts at exactly 0. Calls may follow each other directly.
__device__ __forceinline__ int pick(const float (&weights)[kItemsPerThread], float uniform) {
  __shared__ float warp_sums[kDrawWarps];
  __shared__ int warp_picks[kDrawWarps];
  const int lane = lane_id(), warp = threadIdx.x / kWarpSize;

  float through = 0.f;
#pragma unroll
  for (const float weight : weights) through += weight;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += earlier;
  }
  const float before_in_warp = __shfl_up_sync(kAllLanes, through, 1);
  if (lane == kWarpSize - 1) warp_sums[warp] = through;
  __syncthreads();

  float start = 0.f, total = 0.f;
#pragma unroll
  for (int other = 0; other < kDrawWarps; ++other) {
    if (other == warp) start = total;
    total += warp_sums[other];
  }
  if (lane > 0) start += before_in_warp;
  int picked = kNone;
#pragma unroll
  for (int at = 0; at < kItemsPerThread; ++at) {
    if (weights[at] > 0.f && start <= uniform * total) picked = threadIdx.x * kItemsPerThread + at;
    start += weights[at];
  }
  picked = __reduce_max_sync(kAllLanes, picked);
  if (lane == 0) warp_picks[warp] = picked;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, warp_picks[lane % kDrawWarps]);
}

// The thread's tokens from `first`, which are read before any is used.
template <class T>
__device__ __forceinline__ void weigh_tokens(const Verification& params, const Verdict& verdict, int request,
                                             int first, float (&weights)[kItemsPerThread]) {
  T target[kItemsPerThread] = {}, draft[kItemsPerThread] = {};
#pragma unroll
  for (int at = 0; at < kItemsPerThread; ++at) {
    const bool exists = first + at < params.shape.vocabulary;
    if (exists) target[at] = params.target.row<T>(request, verdict.row)[first + at];
    if (exists && verdict.subtracts_draft) draft[at] = params.draft.row<T>(request, verdict.row)[first + at];
  }
  uint32_t rejected = 0;
  for (int at = 0; at < verdict.rejected_count; ++at) {
    const uint32_t token = verdict.rejected[at] - first;
    if (token < kItemsPerThread) rejected |= 1u << token;
  }
#pragma unroll
  for (int at = 0; at < kItemsPerThread; ++at) {
    const float left = __saturatef(Cta::probability(target[at]) - Cta::probability(draft[at]));
    weights[at] = rejected & 1u << at ? 0.f : left;
  }
}

template <class T>
__global__ void __launch_bounds__(kDrawThreads)
    draw(const __grid_constant__ Verification params, const Scratch scratch) {
  const int request = blockIdx.x, blocks = params.shape.blocks(), first = threadIdx.x * kItemsPerThread;
  wait_for_predecessor();

  // A request with bad values has no masses. What is read in their place is not used.
  Verdict verdict = scratch.verdicts[request];
  Mass masses[kItemsPerThread] = {};
#pragma unroll
  for (int at = 0; at < kItemsPerThread; ++at) {
    if (first + at < blocks) masses[at] = scratch.masses[int64_t{request} * blocks + first + at];
  }
  const PhiloxWords bits = params.seeds.of_row(request).of_quad(kDrawQuad);
  bool has_mass_left = false;
#pragma unroll
  for (const Mass& mass : masses) has_mass_left |= mass.left > 0.f;
  has_mass_left = __syncthreads_or(has_mass_left);
  if (verdict.accepted == kNone) return;
  if (!has_mass_left) verdict = {verdict.accepted, verdict.row};

  float weights[kItemsPerThread];
#pragma unroll
  for (int at = 0; at < kItemsPerThread; ++at)
    weights[at] = has_mass_left ? masses[at].left : masses[at].whole;
  const int block = pick(weights, to_uniform(bits.words[0]));
  int token = kNone;
  if (block != kNone) {
    weigh_tokens<T>(params, verdict, request, block * kBlockTokens + first, weights);
    token = block * kBlockTokens + pick(weights, to_uniform(bits.words[1]));
  }
  if (threadIdx.x == 0) params.tokens.store(request, verdict.accepted, token);
}

template <class Params>
void verify(const Params& params, const Stream& stream) {
  const Shape& shape = params.shape;
  const Scratch scratch(params.scratch, shape);
  const dim3 grid(shape.batch, choose(shape, stream.gpu));
  dispatch_float(shape.dtype, [&]<class T>() {
    launch<weigh<T, Params>>({grid, dim3(kWeighThreads), workspace_bytes(shape.nodes)}, stream, params,
                             scratch);
    launch<draw<T>>({dim3(shape.batch), dim3(kDrawThreads)}, stream, static_cast<const Verification&>(params),
                    scratch);
  });
}

}  // namespace

void run_cuda(const ChainParams& params, const Stream& stream) { verify(params, stream); }

void run_cuda(const TreeParams& params, const Stream& stream) {
  params.is_greedy ? run_greedy_cuda(params, stream) : verify(params, stream);
}

}  // namespace kernrt::speculation
