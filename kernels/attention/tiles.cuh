// Tiles of Q, K and V in shared memory: gathering their rows, and the two products on them.
//
// A tile is rows of kDim 16-bit elements, laid out as TMA and WGMMA want it: groups of 8 rows, each group as
// blocks of 8 rows by 128 bytes. In a block, a row's 16-byte chunk c lies at c ^ (row % 8), so that eight
// rows of one chunk fall in different banks. A tile of FP8 is one of half as many elements.
#pragma once

#include "kernels/attention/rotation.cuh"
#include "kernels/attention/scores.cuh"
#include "kernels/common/async_copy.cuh"
#include "kernels/common/convert.cuh"

namespace kernrt::attention {

// From 128 bytes of a row to its next 128.
inline constexpr int kLineStride = 8 * 128;

template <int kDim>
struct Tile {
  static constexpr int kRowBytes = round_up(2 * kDim, 128);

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

  // One warp fills kRows rows from `first_row` on. Lane r names the source of row r; a null one gives zeros,
  // as do the columns beyond `bytes`.
  template <int kRows, int kUnroll = kRows / 4, int kLines = kRowBytes / 128, int kLineBytes = kLineStride,
            class... Policy>
  __device__ static void gather(uint32_t tile, int first_row, const void* lane_source, int bytes,
                                Policy... policy) {
    for_each_chunk<kRows, kUnroll>(tile, first_row, [&](int row, int chunk, uint32_t target) {
      const uintptr_t source = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(lane_source), row);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        copy_async(target + line * kLineBytes,
                   reinterpret_cast<const void*>(source + 16 * chunk + 128 * line),
                   source != 0 && 16 * chunk < bytes - 128 * line, policy...);
      }
    });
  }

  // The same for rows of FP8. Each 8 bytes land in the chunk that widen() makes of them, in a half that
  // avoids bank conflicts. The same lane copies and widens them, so only its wait for the copies comes
  // between.
  template <int kRows, int kUnroll>
  __device__ static void gather_fp8(uint32_t tile, int first_row, const void* lane_source, int bytes) {
    for_each_chunk<kRows, kUnroll>(tile, first_row, [&](int row, int chunk, uint32_t target) {
      const uintptr_t source = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(lane_source), row);
#pragma unroll
      for (int line = 0; line < kRowBytes / 128; ++line) {
        copy_8_bytes_async(target + row % 2 * 8 + line * kLineStride,
                           reinterpret_cast<const void*>(source + 8 * chunk + 64 * line),
                           source != 0 && 8 * chunk < bytes - 64 * line);
      }
    });
  }

  template <class T, int kRows>
  __device__ static void widen(uint32_t tile, int first_row, DType dtype) {
    // Four loads are in flight at a time.
    constexpr int kLines = kRowBytes / 128, kPasses = kLines <= 2 && kRows % 8 == 0 ? 2 : 1;
    with_fp8_format(dtype, [&]<class Stored>(Stored) {
#pragma unroll 1
      for (int first = first_row; first < first_row + kRows; first += 4 * kPasses) {
        uint2 stored[kPasses][kLines];
        auto each = [&](auto body) {
          int pass = 0;
          for_each_chunk<4 * kPasses, kPasses>(tile, first, [&](int row, int, uint32_t target) {
#pragma unroll
            for (int line = 0; line < kLines; ++line)
              body(stored[pass][line], target + line * kLineStride, row % 2 * 8);
            ++pass;
          });
        };
        each([](uint2& bytes, uint32_t chunk, int half) { bytes = shared_at<uint2>(chunk + half); });
        each([](uint2& bytes, uint32_t chunk, int) {
          const uint2 low = widen_quad<T, Stored>(bytes.x), high = widen_quad<T, Stored>(bytes.y);
          shared_at<uint4>(chunk) = {low.x, low.y, high.x, high.y};
        });
      }
    });
  }

  // One warp rotates rows that it has filled, and has waited for. `position_of(row)` counts from `first_row`.
  template <class T, int kRows, class PositionOf>
  __device__ static void rotate(const RunParams& params, uint32_t tile, int first_row,
                                PositionOf position_of) {
    const int half = params.shape.head_dim / 2, lane = lane_id_afresh();
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < half; first += 2 * kWarpSize) {
      const int channel = first + 2 * lane;
      const Rotation rotation(params.rope, channel);
      auto pair_at = [&](int row, int column) -> uint32_t& {
        return shared_at<uint32_t>(tile + offset(first_row + row, column / 8 % 8) +
                                   column / 64 * kLineStride + column % 8 * 2);
      };
      int lane_position = 0;
#pragma unroll 1
      for (int row = 0; row < kRows; row += 2) {
        if (row % kWarpSize == 0) lane_position = position_of(row + lane);
        const int positions[2] = {__shfl_sync(kAllLanes, lane_position, row),
                                  __shfl_sync(kAllLanes, lane_position, row + 1)};
        if (channel >= half) continue;
        uint32_t low[2] = {pair_at(row, channel), pair_at(row + 1, channel)};
        uint32_t high[2] = {pair_at(row, channel + half), pair_at(row + 1, channel + half)};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          rotation.turn<T>(positions[i], low[i], high[i]);
          pair_at(row + i, channel) = low[i];
          pair_at(row + i, channel + half) = high[i];
        }
      }
    }
    __syncwarp();
  }

 private:
  // Calls body(row, chunk, address) for this lane's chunks of the first line, four rows to a pass of the
  // warp.
  template <int kRows, int kUnroll, class Body>
  __device__ __forceinline__ static void for_each_chunk(uint32_t tile, int first_row, Body body) {
    const int lane = lane_id_afresh(), lane_row = lane / 8, chunk = lane % 8;
    if constexpr (kRows % 8 == 0) tile += first_row * kRowBytes, first_row = 0;
    const uint32_t unswizzled = tile + lane_row * 128 + chunk * 16;
#pragma unroll kUnroll
    for (int pass = 0; pass < kRows / 4; ++pass) {
      // A pass lies in one half of a group of 8 rows. The XOR must come after `tile` is added: see
      // copy_async.
      const int row = first_row + 4 * pass;
      body(4 * pass + lane_row, chunk,
           (unswizzled ^ (lane_row + (row & 4)) * 16) + (row & ~7) * kRowBytes + (row & 4) * 128);
    }
  }
};

template <int kMostBytes>
__device__ void prefetch_row(const void* row, int bytes) {
#pragma unroll
  for (int at = 0; at < kMostBytes; at += kPrefetchBytes) {
    if (at < bytes) prefetch(static_cast<const char*>(row) + at);
  }
}

// `first_key` is that of `first_row`.
template <class Head, int kRows>
__device__ __forceinline__ void rotate_keys(const RunParams& params, const WorkItem& item, uint32_t tile,
                                            int first_row, int first_key) {
  Head::KeyTile::template rotate<typename Head::Element, kRows>(
      params, tile, first_row, [&](int row) { return position_in(params, item, first_key + row); });
}

// 16 rows of Q in registers. For keys in FP8, a lane has the four neighbouring columns that it gets of those.
template <class Head>
__device__ __forceinline__ void load_query_tile(uint32_t (&fragments)[Head::kDim / 16][4],
                                                const RunParams& params, const WorkItem& item,
                                                int first_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto place =
        params.query_of(item.request.q_begin, item.head, item.row_begin + first_row + lane_row(half));
    const int columns = params.holds(item.request, place) ? params.shape.head_dim : 0;
    const auto* row = params.q.at<typename Head::Element>(place.token, place.head);
    if constexpr (Head::kFp8) {
      const auto* quads = reinterpret_cast<const uint2*>(row + 2 * lane_column());
#pragma unroll
      for (int step = 0; step < Head::kDim / 16; ++step) {
        const uint2 quad = 16 * step < columns ? quads[4 * step] : uint2{};
        fragments[step][half] = quad.x;
        fragments[step][2 + half] = quad.y;
      }
    } else {
      const auto* pairs = reinterpret_cast<const uint32_t*>(row + lane_column());
#pragma unroll
      for (int group = 0; group < Head::kDim / 8; ++group)
        fragments[group / 2][group % 2 * 2 + half] = 8 * group < columns ? pairs[4 * group] : 0;
    }
  }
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
