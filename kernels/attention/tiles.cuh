// Tiles of Q, K and V in shared memory: gathering their rows, and the two products on them.
//
// A tile is rows of kDim 16-bit elements, and starts at a multiple of 128 bytes. Within each 128 bytes of a
// row, the 16-byte chunk c lies at c ^ (row % 8), so that eight rows of one chunk fall in different banks.
#pragma once

#include "kernels/attention/params.h"
#include "kernels/attention/softmax.cuh"
#include "kernels/common/async_copy.cuh"
#include "kernels/common/convert.cuh"

namespace kernrt::attention {

template <int kDim>
struct Tile {
  static constexpr int kRowBytes = 2 * kDim;

  // The offset of one of a row's first eight chunks.
  __device__ static uint32_t offset(int row, int chunk) { return row * kRowBytes + (chunk ^ row % 8) * 16; }

  // From the address of chunk 0 or 1 to that of 16 * `step` columns further on.
  __device__ static uint32_t advance(uint32_t address, int step) {
    return (address ^ step % 4 * 32) + step / 4 * 128;
  }

  // What this lane gives ldmatrix, for Q and V and for K, whose matrices come in another order.
  __device__ static uint32_t rows_first() { return offset(lane_id() % 16, lane_id() / 16); }
  __device__ static uint32_t columns_first() {
    return offset(lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2);
  }

  // One warp fills kRows rows from `first_row` on. Lane r names the source of row r; a null one gives zeros.
  template <int kRows, class... Policy>
  __device__ static void gather(uint32_t tile, int first_row, const void* lane_source, Policy... policy) {
    const int lane = lane_id_afresh();
#pragma unroll
    for (int pass = 0; pass < kRows / 4; ++pass) {
      const int row = 4 * pass + lane / 8, chunk = lane % 8;
      const uintptr_t source = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(lane_source), row);
#pragma unroll
      for (int line = 0; line < kRowBytes; line += 128) {
        copy_async(tile + offset(first_row + row, chunk) + line,
                   reinterpret_cast<const void*>(source + 16 * chunk + line), source != 0, policy...);
      }
    }
  }
};

// One key's row, looked up a step before it is needed so that the table's latency is hidden.
struct KeyLookup {
  int64_t page = 0;
  int32_t slot = kNone;  // kNone beyond the keys

  KeyLookup() = default;

  __device__ KeyLookup(const PageTable& table, int64_t origin, int32_t key, int32_t key_end) {
    if (key >= key_end) return;
    page = table.page_id(origin, key);
    slot = table.slot_of(origin, key);
  }

  // A key on a page that does not exist sets `bad`, and has the slot kNone like one beyond the keys.
  __device__ KeyPlace checked(const PageTable& table, bool& bad) const {
    const bool exists = table.is_page(page);
    bad |= slot != kNone && !exists;
    return {static_cast<int32_t>(page), exists ? slot : kNone};
  }
};

// Null for a row to fill with zeros: a weight of 0 does not cancel NaN in memory that is not the request's.
template <class T>
__device__ const T* row_or_null(const KvArray& array, KeyPlace place, int head) {
  return place.slot == kNone ? nullptr : array.at<T>(place, head);
}

// scores = Q K^T. `query(tile, step, fragment)` supplies 16 columns of a tile of Q.
template <class T, int kDim, int kKeys, int kTiles, class Query>
__device__ __forceinline__ void multiply_keys(Fragment<kKeys> (&scores)[kTiles], uint32_t k_tile,
                                              Query query) {
  const uint32_t address = k_tile + Tile<kDim>::columns_first();
#pragma unroll
  for (auto& fragment : scores) fragment = {};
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
template <class T, int kDim, int kKeys, int kTiles>
__device__ __forceinline__ void multiply_values(OnlineSoftmax<kDim> (&rows)[kTiles],
                                                const Fragment<kKeys> (&weights)[kTiles], uint32_t v_tile) {
  const uint32_t address = v_tile + Tile<kDim>::rows_first();
#pragma unroll
  for (int key = 0; key < kKeys; key += 16) {
    uint32_t p[kTiles][4];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &weights[tile].values[key / 8 + i / 2][i % 2 * 2];
        p[tile][i] = pack_pair_in_range<T>(pair[0], pair[1]);
      }
    }
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t v[4];
      load_matrices_transposed(v, Tile<kDim>::advance(address, step) + key * Tile<kDim>::kRowBytes);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        multiply_add<T>(rows[tile].sums.values[2 * step], p[tile], v[0], v[1]);
        multiply_add<T>(rows[tile].sums.values[2 * step + 1], p[tile], v[2], v[3]);
      }
    }
  }
}

}  // namespace kernrt::attention
