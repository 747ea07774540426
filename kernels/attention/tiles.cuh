// Tiles of Q, K and V in shared memory: gathering their rows, and the two products on them.
//
// A tile is rows of kDim 16-bit elements, laid out as TMA and WGMMA want it: groups of 8 rows, each group as
// blocks of 8 rows by 128 bytes. In a block, a row's 16-byte chunk c lies at c ^ (row % 8), so that eight
// rows of one chunk fall in different banks.
#pragma once

#include "kernels/attention/lookup.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/common/async_copy.cuh"
#include "kernels/common/convert.cuh"

namespace kernrt::attention {

// From 128 bytes of a row to its next 128.
inline constexpr int kLineStride = 8 * 128;

template <int kDim>
struct Tile {
  static constexpr int kRowBytes = 2 * kDim;

  // The offset of one of a row's first eight chunks.
  __device__ static uint32_t offset(int row, int chunk) {
    return (row & ~7) * kRowBytes + (row & 7) * 128 + (chunk ^ (row & 7)) * 16;
  }

  // From the address of chunk 0 or 1 to that of 16 * `step` columns further on.
  __device__ static uint32_t advance(uint32_t address, int step) {
    return (address ^ step % 4 * 32) + step / 4 * kLineStride;
  }

  // What this lane gives ldmatrix, for Q and V and for K, whose matrices come in another order.
  __device__ static uint32_t rows_first(int lane = lane_id()) { return offset(lane % 16, lane / 16); }
  __device__ static uint32_t columns_first() {
    return offset(lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2);
  }

  // One warp fills kRows rows from `first_row` on. Lane r names the source of row r; a null one gives zeros.
  template <int kRows, int kUnroll = kRows / 4, int kLines = kDim / 64, int kLineBytes = kLineStride,
            class... Policy>
  __device__ static void gather(uint32_t tile, int first_row, const void* lane_source, Policy... policy) {
    const int lane = lane_id_afresh(), lane_row = lane / 8, chunk = lane % 8;
    if constexpr (kRows % 8 == 0) tile += first_row * kRowBytes, first_row = 0;
    const uint32_t unswizzled = tile + lane_row * 128 + chunk * 16;
#pragma unroll kUnroll
    for (int pass = 0; pass < kRows / 4; ++pass) {
      const uintptr_t source =
          __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(lane_source), 4 * pass + lane_row);
      // A pass lies in one half of a group of 8 rows. The XOR must come after `tile` is added: see
      // copy_async.
      const int row = first_row + 4 * pass;
      const uint32_t target =
          (unswizzled ^ (lane_row + (row & 4)) * 16) + (row & ~7) * kRowBytes + (row & 4) * 128;
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        copy_async(target + line * kLineBytes,
                   reinterpret_cast<const void*>(source + 16 * chunk + 128 * line), source != 0, policy...);
      }
    }
  }
};

template <int kDim, class T>
__device__ void prefetch_row(const T* row) {
#pragma unroll
  for (int column = 0; column < kDim; column += kPrefetchBytes / sizeof(T)) prefetch(row + column);
}

// scores = Q K^T. `query(tile, step, fragment)` supplies 16 columns of a tile of Q.
template <class Head, int kKeys, int kTiles, class Query>
__device__ __forceinline__ void multiply_keys(Fragment<kKeys> (&scores)[kTiles], uint32_t k_tile,
                                              Query query) {
  using T = Head::Element;
  constexpr int kDim = Head::kDim;
  const uint32_t address = k_tile + Tile<kDim>::columns_first();
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) scores[tile] = {};
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    uint32_t q[kTiles][4];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) query(tile, step, q[tile]);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t k[4];
      load_matrices(k, Tile<kDim>::advance(address, step) + key * Tile<kDim>::kRowBytes);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        multiply_add<T>(scores[tile].values[key / 8], q[tile], k[0], k[1]);
        multiply_add<T>(scores[tile].values[key / 8 + 1], q[tile], k[2], k[3]);
      }
    }
  }
}

// sums += weights V
template <class Head, int kTiles, int kKeySteps>
__device__ __forceinline__ void multiply_values(OnlineSoftmax<Head::kDimV> (&rows)[kTiles],
                                                const uint32_t (&weights)[kTiles][kKeySteps][4],
                                                uint32_t v_tile) {
  using T = Head::Element;
  constexpr int kDim = Head::kDimV;
  const uint32_t address = v_tile + Tile<kDim>::rows_first();
#pragma unroll
  for (int key = 0; key < 16 * kKeySteps; key += 16) {
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t v[4];
      load_matrices_transposed(v, Tile<kDim>::advance(address, step) + key * Tile<kDim>::kRowBytes);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        multiply_add<T>(rows[tile].sums.values[2 * step], weights[tile][key / 16], v[0], v[1]);
        multiply_add<T>(rows[tile].sums.values[2 * step + 1], weights[tile][key / 16], v[2], v[3]);
      }
    }
  }
}

}  // namespace kernrt::attention
