// The mainloop of the layer for few tokens. A team of eight lanes takes an item, straight into registers.
//
// Each four lanes give the tensor cores their own weights and their own inputs, and only the diagonal of the
// result counts. So a warp's items need have nothing in common, and are neighbours in memory.
#pragma once

#include "kernels/common/async_copy.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/tensor_core.cuh"
#include "kernels/gemm/elements.cuh"
#include "kernels/moe/few_tokens_pass.h"

namespace kernrt::moe::few_tokens {

inline constexpr int kTeamLanes = 8, kWarpTeams = kWarpSize / kTeamLanes;
inline constexpr int kLoadBytes = kTeamLanes * kPackBytes;
static_assert(kLoadBytes == gemm::kBlock && kTeamLanes == 2 * kPieceBlocks);

struct Slot {
  int32_t expert, input;  // the input is a row of the staged ones
};

// The loads below may come before wait_for_predecessor(), so they pass L1 by.

__device__ __forceinline__ uint4 load_once(const char* source, bool wanted, CachePolicy policy) {
  uint4 pack = {};
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %6, 0;"
      "@wanted ld.global.cg.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5; }"
      : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w)
      : "l"(source), "l"(policy.bits), "r"(int{wanted}));
  return pack;
}

// Of a 16-bit or fp32 value, for gemm::bias_of.
__device__ __forceinline__ uint32_t load_bits(const gemm::Factors& factors, int32_t matrix, int32_t row) {
  const int64_t offset = factors.offset(matrix, row);
  if (factors.element == gemm::Element::kFloat32)
    return __ldcg(static_cast<const uint32_t*>(factors.data) + offset);
  return __ldcg(static_cast<const uint16_t*>(factors.data) + offset);
}

// An item in a team's registers. Each half of the team looks after one row's scales, bias and sum.
template <class T, bool kIsFp8>
class Step {
 public:
  // Beyond the share's end it loads no weights.
  __device__ __forceinline__ void load(const Pass& pass, const Share& share, const Slot* slots,
                                       int32_t index) {
    const int32_t items = pass.items_in(share);
    const Item item = pass.item_at(share, lesser(index, items - 1));
    const Slot slot = slots[item.slot];
    const int32_t start = item.piece * kPieceBytes, bytes = index < items ? pass.row_bytes - start : 0;
    const int32_t own = member() * kPackBytes;
    const char* first = pass.row_at(slot.expert, item.row) + start + own;
    const char* const rows[] = {first, first + pass.second_row * pass.projection.weight.line_bytes};
    const CachePolicy policy = CachePolicy::streaming();
#pragma unroll
    for (int at = 0; at < kPieceBlocks; ++at) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        weights_[at][row] = load_once(rows[row] + at * kLoadBytes, own + at * kLoadBytes < bytes, policy);
    }

    const int32_t row = item.row + half() * pass.second_row, block = member() % kPieceBlocks;
    const Projection& projection = pass.projection;
    staged_piece_ = slot.input * pass.pieces.value() + item.piece;
    scale_ = 0.f;
    if (kIsFp8 && block * gemm::kBlock < bytes) {
      scale_ = __ldcg(static_cast<const float*>(projection.scale.data) +
                      projection.scale.offset(slot.expert, row, item.piece * kPieceBlocks + block));
    }
    bias_bits_ = 0;
    if (projection.bias && item.piece == 0) bias_bits_ = load_bits(projection.bias, slot.expert, row);
  }

  // Leaves the item's two sums in shared memory. A pair's first item has the biases in them.
  __device__ __forceinline__ void multiply(const Pass& pass, const Share& share, char* shared,
                                           int32_t index) const {
    const auto* inputs = reinterpret_cast<const uint4*>(shared + staged_piece_ * kPieceBytes) + member();
    float totals[2] = {};
    if constexpr (kIsFp8) {
      const auto* input_scales = reinterpret_cast<const float*>(shared + pass.scales_at);
      const float scale = input_scales[staged_piece_ * kPieceBlocks + member() % kPieceBlocks] * scale_;
#pragma unroll
      for (int at = 0; at < kPieceBlocks; ++at) {
        float sum[4] = {};
        multiply_packs(sum, weights_[at], inputs[at * kTeamLanes]);
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          totals[row] = fmaf(diagonal(sum, row),
                             __shfl_sync(kAllLanes, scale, row * kPieceBlocks + at, kTeamLanes), totals[row]);
        }
      }
    } else {
      float sum[4] = {};
#pragma unroll
      for (int at = 0; at < kPieceBlocks; ++at) multiply_packs(sum, weights_[at], inputs[at * kTeamLanes]);
#pragma unroll
      for (int row = 0; row < 2; ++row) totals[row] = diagonal(sum, row);
    }

    const float other_half = __shfl_xor_sync(kAllLanes, half() ? totals[0] : totals[1], kTeamLanes / 2);
    const float total = (half() ? totals[1] : totals[0]) + other_half;
    if (is_on_diagonal() && index < pass.items_in(share)) {
      reinterpret_cast<float*>(shared + pass.sums_at)[2 * index + half()] =
          total + gemm::bias_of(pass.projection.bias, bias_bits_);
    }
  }

 private:
  __device__ __forceinline__ static int member() { return threadIdx.x % kTeamLanes; }
  __device__ __forceinline__ static int half() { return member() / 4; }

  // Row g of the result meets column g in lane 4 g + g / 2, as element g % 2.
  __device__ __forceinline__ static bool is_on_diagonal() { return lane_id() % 4 == lane_id() / kTeamLanes; }
  __device__ __forceinline__ static float diagonal(const float (&sum)[4], int row) {
    return half() ? sum[2 * row + 1] : sum[2 * row];
  }

  __device__ __forceinline__ static void multiply_packs(float (&sum)[4], const uint4 (&rows)[2],
                                                        uint4 input) {
    if constexpr (kIsFp8) {
      auto multiply_words = [&](uint32_t first, uint32_t second, uint32_t x) {
        const uint2 a = widen_quad<Half, E4M3>(first), b = widen_quad<Half, E4M3>(second);
        const uint2 wide_x = widen_quad<Half, E4M3>(x);
        multiply_add<Half>(sum, {a.x, b.x, a.y, b.y}, wide_x.x, wide_x.y);
      };
      multiply_words(rows[0].x, rows[1].x, input.x);
      multiply_words(rows[0].y, rows[1].y, input.y);
      multiply_words(rows[0].z, rows[1].z, input.z);
      multiply_words(rows[0].w, rows[1].w, input.w);
    } else {
      multiply_add<T>(sum, {rows[0].x, rows[1].x, rows[0].y, rows[1].y}, input.x, input.y);
      multiply_add<T>(sum, {rows[0].z, rows[1].z, rows[0].w, rows[1].w}, input.z, input.w);
    }
  }

  uint4 weights_[kPieceBlocks][2];
  int32_t staged_piece_;
  float scale_;
  uint32_t bias_bits_;
};

// Starts a share's items from `begin` to `end` on their way to L2.
__device__ __forceinline__ void prefetch_items(const Pass& pass, const Share& share, const Slot* slots,
                                               int32_t begin, int32_t end) {
  static_assert(kTeamLanes * kPrefetchBytes == kPieceBytes);
  end = lesser(end, pass.items_in(share));
#pragma unroll 1
  for (int32_t index = begin + threadIdx.x / kTeamLanes; index < end; index += blockDim.x / kTeamLanes) {
    const Item item = pass.item_at(share, index);
    const int32_t at = item.piece * kPieceBytes + threadIdx.x % kTeamLanes * kPrefetchBytes;
    if (at >= pass.row_bytes) continue;
    const char* first = pass.row_at(slots[item.slot].expert, item.row) + at;
    prefetch(first);
    prefetch(first + pass.second_row * pass.projection.weight.line_bytes);
  }
}

}  // namespace kernrt::moe::few_tokens
