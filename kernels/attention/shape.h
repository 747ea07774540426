// What is known of attention before any length is: the configuration, the bounds, and the sizes of tiles.
#pragma once

#include "kernels/common/dtype.h"

namespace kernrt::attention {

inline constexpr int32_t kMaxBatch = 1 << 20;
inline constexpr int32_t kMaxKvLen = 1 << 30;
inline constexpr int32_t kMaxRows = 1 << 30;  // tokens times query heads
inline constexpr int32_t kNoWindow = kMaxKvLen;
inline constexpr int32_t kMaxHeadDim = 512;

// The query heads that share a KV head are packed into the rows of one tile: row = token * group + head.
struct Shape {
  int32_t qo_heads, kv_heads, head_dim, head_dim_v;
  DType dtype;  // of the output, and what FP8 is widened to
  bool causal;
  // Bounds on every batch that is planned.
  int32_t batch, max_tokens, max_qo_len, max_kv_len;
  int32_t window_left = kNoWindow;
  DType q_dtype = dtype, kv_dtype = dtype;
  bool rotates = false;
  bool bends_scores = false;  // by a soft cap, ALiBi or a variant
  bool sparse = false;
  bool invariant = false;

  KERNRT_HD int32_t group() const { return qo_heads / kv_heads; }
  // Of K and V together, for one key and head, on a GPU.
  KERNRT_HD int32_t key_bytes() const { return (is_fp8(kv_dtype) ? 1 : 2) * (head_dim + head_dim_v); }
  constexpr bool has_whole_fp8_packs() const { return (head_dim | head_dim_v) % 16 == 0; }
  KERNRT_HD int32_t max_request_rows() const { return max_qo_len * group(); }
  KERNRT_HD int32_t max_keys_read() const {
    return max_kv_len - window_left > max_qo_len ? window_left + max_qo_len : max_kv_len;
  }

  // The head size that the GPU's kernels pad to.
  KERNRT_HD constexpr int32_t tile_dim() const {
    const int32_t widest = greater(head_dim, head_dim_v);
    if (widest <= 128) return widest <= 64 ? 64 : 128;
    if (head_dim <= 192 && head_dim_v <= 128) return 192;
    return head_dim <= 256 ? 256 : kMaxHeadDim;
  }

  // Whether the GPU's 16-bit kernels read a copy of q: widened, rotated, or safe from `out=q` between passes.
  constexpr bool stages_queries() const { return is_fp8(q_dtype) || rotates || head_dim == kMaxHeadDim; }
};

KERNRT_HD constexpr int32_t tile_dim_v(int32_t tile_dim) { return tile_dim == 192 ? 128 : tile_dim; }

inline constexpr int32_t kLongRows = 128;

// Keys in a block of the long-query kernels: the most whose scores fit in registers and shared memory.
KERNRT_HD constexpr int32_t portable_keys(int32_t tile_dim) {
  return tile_dim >= 256 ? 32 : tile_dim == 128 ? 48 : 64;
}
KERNRT_HD constexpr int32_t hopper_keys(int32_t tile_dim) {
  return tile_dim == kMaxHeadDim ? 32 : tile_dim == 256 ? 80 : tile_dim == 64 ? 192 : 128;
}
inline constexpr int32_t kFp8Keys = 128;
// Head size 256 has no registers for the second level of sums that products in FP8 need.
inline constexpr int32_t kMaxFp8Dim = 192;

// The sums of head size 512 do not fit in registers, so a run makes passes over this many columns of V.
KERNRT_HD constexpr int32_t pass_columns(bool hopper) { return hopper ? 256 : 128; }

// The short-query kernel: each warp streams its own tiles of 16 or 32 keys through this much shared memory.
inline constexpr int32_t kShortSharedBytes = 98 * 1024;
KERNRT_HD constexpr int32_t short_warps(int32_t tile_dim) { return tile_dim > 128 ? 2 : 4; }
KERNRT_HD constexpr int32_t short_warp_keys(int32_t tile_dim, bool fp8) {
  return tile_dim == 64 || fp8 ? 32 : 16;
}

}  // namespace kernrt::attention
