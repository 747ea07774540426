// The two producer warps that transpose V for products in FP8.
#pragma once

#include "kernels/attention/cutter.h"
#include "kernels/attention/hopper_storage.cuh"

namespace kernrt::attention {

// One warp transposes half a block of V for WGMMA, whose FP8 operands must be dense along the keys. Within
// each 16, the keys end up in the order in which a lane holds their weights.
template <int kDim, int kKeys>
__device__ __forceinline__ void transpose_fp8_values(uint32_t source_tile, uint32_t target_tile, int half) {
  using Source = Tile<kDim / 2>;
  using Target = Tile<kKeys / 2>;
  // A piece is 32 keys by 16 columns.
  constexpr int kGroups = kKeys / 2 / 32, kPieces = kGroups * kDim / 16, kInFlight = 6;
  const int lane = lane_id();
  const uint32_t source = source_tile + half * (kKeys / 2) * Source::kRowBytes + Source::offset(lane, 0);
  const uint32_t target = Target::advance(target_tile + Target::rows_first(lane), half * kGroups);
  uint32_t quads[kPieces][4];
#pragma unroll
  for (int piece = -kInFlight; piece < kPieces; ++piece) {
    if (piece >= 0) {
      const uint32_t (&keys)[4] = quads[piece];
      store_matrices(Target::advance(target, piece % kGroups) + piece / kGroups * 16 * Target::kRowBytes,
                     {__byte_perm(keys[0], keys[1], 0x6420), __byte_perm(keys[0], keys[1], 0x7531),
                      __byte_perm(keys[2], keys[3], 0x6420), __byte_perm(keys[2], keys[3], 0x7531)});
    }
    if (const int next = piece + kInFlight; next < kPieces)
      load_matrices_transposed(quads[next],
                               (source ^ 16 * (next / kGroups)) + next % kGroups * 32 * Source::kRowBytes);
  }
}

template <class Storage>
__device__ __forceinline__ void transpose_blocks(const RunParams& params, Storage& storage, int warp,
                                                 int index) {
  static_assert(Storage::kTransposerWarps == 2);
  typename Storage::VTurn source;
  typename Storage::TransposedTurn target;
  while (index != kNone) {
    WorkItem item = params.schedule.long_items[index];
    const KeyFinder<false> finder(params, item);  // which may leave the item no keys
    index = uniform(item.next);
    for (int blocks = uniform(steps_for(item.key_end - item.key_begin, Storage::kKeys)); blocks > 0;
         --blocks) {
      storage.transposed_ring.wait_drained(target);
      storage.v_ring.wait_filled(source);
      transpose_fp8_values<Storage::Head::kDimV, Storage::kKeys>(
          shared_address(storage.v[source.stage()]), shared_address(storage.transposed[target.stage()]),
          warp);
      storage.v_ring.mark_drained_by_lanes(source);
      hopper::fence_for_wgmma();
      storage.transposed_ring.mark_filled(target);
      target = target.next();
      source = source.next();
    }
  }
}

}  // namespace kernrt::attention
