// Tiles of Q, K and V in shared memory: gathering their rows, and the two products on them.
//
// A tile is rows of kDim 16-bit elements, laid out as TMA and WGMMA want it: groups of 8 rows, each group as
// blocks of 8 rows by 128 bytes. In a block, a row's 16-byte chunk c lies at c ^ (row % 8), so that eight
// rows of one chunk fall in different banks.
#pragma once

#include "kernels/attention/params.h"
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
  __device__ static uint32_t rows_first() { return offset(lane_id() % 16, lane_id() / 16); }
  __device__ static uint32_t columns_first() {
    return offset(lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2);
  }

  // One warp fills kRows rows from `first_row` on. Lane r names the source of row r; a null one gives zeros.
  template <int kRows, int kUnroll = kRows / 4, class... Policy>
  __device__ static void gather(uint32_t tile, int first_row, const void* lane_source, Policy... policy) {
    const int lane = lane_id_afresh();
#pragma unroll kUnroll
    for (int pass = 0; pass < kRows / 4; ++pass) {
      const int row = 4 * pass + lane / 8, chunk = lane % 8;
      const uintptr_t source = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(lane_source), row);
#pragma unroll
      for (int line = 0; line < kRowBytes / 128; ++line) {
        copy_async(tile + offset(first_row + row, chunk) + line * kLineStride,
                   reinterpret_cast<const void*>(source + 16 * chunk + 128 * line), source != 0, policy...);
      }
    }
  }
};

// Whether a worker has anything to do. Both loads start at once.
__device__ __forceinline__ bool has_first_item(const Schedule& schedule, const WorkItem& first) {
  return (schedule.header->fingerprint == schedule.fingerprint) & (first.request_index != kNone);
}

// Returns the origin of an item's keys. If the table is too short, every key counts as on a bad page, and the
// item is cut down to one step: that makes its rows NaN, and its length may be absurd.
__device__ __forceinline__ int64_t find_keys(const PageTable& table, WorkItem& item, int step) {
  const int64_t origin = table.origin_of(item.request_index, item.request);
  if (origin == PageTable::kTooShort) item.key_end = lesser(item.key_end, item.key_begin + step);
  return origin;
}

// In place of a slot. kNone stands for a key beyond the end.
inline constexpr int32_t kBadPage = -2;

// One key's row, looked up a step before it is needed so that the table's latency is hidden.
struct KeyLookup {
  int64_t page = kNone;
  int32_t slot = kNone;

  KeyLookup() = default;

  __device__ KeyLookup(const PageTable& table, int64_t origin, int32_t key, int32_t key_end) {
    if (key >= key_end) return;
    if (origin != PageTable::kTooShort) page = table.page_id(origin, key);
    slot = table.slot_of(origin, key);
  }

  __device__ KeyPlace checked(const PageTable& table) const {
    return {static_cast<int32_t>(page), slot == kNone || table.is_page(page) ? slot : kBadPage};
  }
};

// A key on a bad page reads as this, which makes NaN of just the rows that see it. NaN in fp16 and in bf16.
struct alignas(16) NanRow {
  uint16_t bits[256];

  constexpr NanRow() {
    for (uint16_t& element : bits) element = 0x7fff;
  }
};
static __device__ const NanRow kNanRow;

// The next three give null for a row to fill with zeros.
template <class T>
__device__ const void* key_row(const RunParams& params, KeyPlace place, int head) {
  if (place.slot >= 0) return params.k.at<T>(place, head);
  return place.slot == kBadPage ? &kNanRow : nullptr;
}

// A weight of 0 does not cancel NaN in memory that is not the request's.
template <class T>
__device__ const void* value_row(const RunParams& params, KeyPlace place, int head) {
  return place.slot >= 0 ? params.v.at<T>(place, head) : nullptr;
}

template <class T>
__device__ const T* query_row(const RunParams& params, const WorkItem& item, int row) {
  const auto place = params.query_of(item.request.q_begin, item.head, item.row_begin + row);
  return params.holds(item.request, place) ? params.q.at<T>(place.token, place.head) : nullptr;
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
