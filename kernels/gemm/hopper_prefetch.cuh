// Draws scattered pieces of the weights into L2 while memory would be idle. Whole warps call these.
#pragma once

#include "kernels/gemm/hopper_storage.cuh"

namespace kernrt::gemm {

__device__ __forceinline__ void prefetch_piece(const char* piece) {
  if (cute::elect_one_sync()) hopper::prefetch_bytes(piece, Scatter::kPieceBytes);
}

__device__ __forceinline__ uint32_t piece_in(int32_t round) { return round * gridDim.x + blockIdx.x; }

// The next product counts its own pieces up from 0, so these count down.
__device__ __forceinline__ void prefetch_for_next(const Prefetches& prefetches, int32_t round) {
  prefetch_piece(prefetches.next.piece(~piece_in(round)));
}

// Asking for all at once would delay the predecessor's own loads.
template <class S>
__device__ __forceinline__ void prefetch_until_first_tile(const Prefetches& prefetches, S& storage) {
  auto due = static_cast<uint32_t>(clock());
#pragma unroll 1
  for (int32_t round = 0; round < prefetches.own_rounds + prefetches.next_rounds; ++round) {
    due += prefetches.pace;
    do {
      if (__any_sync(kAllLanes, storage.tile_ring.is_filled({}))) return;
    } while (__any_sync(kAllLanes, static_cast<int32_t>(static_cast<uint32_t>(clock()) - due) < 0));
    if (round < prefetches.own_rounds) {
      prefetch_piece(prefetches.own.piece(piece_in(round)));
    } else {
      prefetch_for_next(prefetches, round - prefetches.own_rounds);
    }
  }
}

__device__ __forceinline__ void prefetch_after_last_step(const Prefetches& prefetches) {
#pragma unroll 1
  for (int32_t round = 0; round < prefetches.last_rounds; ++round)
    prefetch_for_next(prefetches, prefetches.next_rounds + round);
}

}  // namespace kernrt::gemm
