// One warp's slice of the channels, in the portable kernel: a quarter of the latent ones, which are also its
// columns of the values, and a quarter of the rotary ones. No other warp reads its part of a key.
#pragma once

#include "kernels/attention/kernels.cuh"
#include "kernels/attention/tiles.cuh"
#include "kernels/mla/params.h"

namespace kernrt::mla {

inline constexpr int kSlices = 4, kSliceLatent = kLatentDim / kSlices, kSliceRope = kRopeDim / kSlices;

// Of 16 rows, as the tensor cores take a left operand.
struct QuerySlice {
  uint32_t latent[kSliceLatent / 16][4], rope[4];

  template <class T>
  __device__ __forceinline__ void load(const Params& params, const attention::WorkItem& item, int first_row,
                                       int slice) {
    const int lane = lane_id_afresh();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto place =
          params.query_of(item.request.q_begin, 0, item.row_begin + first_row + lane / 4 + 8 * half);
      auto pairs_of = [&](const attention::TokenArray& array, int first_column) {
        return reinterpret_cast<const uint32_t*>(array.at<T>(place.token, place.head) + first_column) +
               lane % 4;
      };
#pragma unroll
      for (int step = 0; step < kSliceLatent / 16; ++step) latent[step][half] = latent[step][2 + half] = 0;
      rope[half] = rope[2 + half] = 0;
      if (!params.holds(item.request, place)) continue;
      const uint32_t *latent_pairs = pairs_of(params.q, slice * kSliceLatent),
                     *rope_pairs = pairs_of(params.q_pe, slice * kSliceRope);
#pragma unroll
      for (int group = 0; group < kSliceLatent / 8; ++group)
        latent[group / 2][group % 2 * 2 + half] = latent_pairs[4 * group];
      rope[half] = rope_pairs[0], rope[2 + half] = rope_pairs[4];
    }
  }
};

// Where a slice of one key comes from. Null gives zeros. A key on a bad page is NaN only in its rotary
// channels, so that it is harmless as a value to the rows that do not see it.
struct KeySource {
  const void *latent, *rope;

  __device__ __forceinline__ KeySource(const Params& params, attention::KeyLookup lookup, int slice) {
    const attention::KeyPlace place = lookup.checked(params.table);
    const uint32_t element_bytes = is_fp8(params.shape.kv_dtype) ? 1 : 2;
    latent = params.k.at(place, 0) + slice * kSliceLatent * element_bytes;
    rope = params.k_pe.at(place, 0) + slice * kSliceRope * element_bytes;
    if (place.slot >= 0) return;
    latent = nullptr;
    rope = place.slot == attention::kBadPage ? &attention::kNanRow : nullptr;
  }
};

// Of 16 keys, in shared memory: a tile of attention's, and then the rotary channels. A whole warp calls each
// function.
template <class T>
struct KeySlice {
  using Head = attention::Head<T, attention::Flavour::kPlain, kSliceLatent>;
  using Tile = Head::KeyTile;
  static constexpr int kKeys = 16, kBytes = 2 * kKeys * (kSliceLatent + kSliceRope);

  uint32_t address;  // a multiple of 128

  // Lane k gives the source of key k. FP8 fills the first half of each row.
  __device__ __forceinline__ void gather(KeySource source, bool fp8) const {
    const int lane = lane_id_afresh();
    const uintptr_t rope = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(source.rope), lane / 2);
    const uint32_t target = rope_chunk(lane / 2, lane % 2);
    if (fp8) {
      Tile::template gather<kKeys, kKeys / 4, 1>(address, 0, source.latent, kSliceLatent);
      copy_8_bytes_async(target, reinterpret_cast<const void*>(rope + lane % 2 * 8), rope != 0);
    } else {
      Tile::template gather<kKeys>(address, 0, source.latent, 2 * kSliceLatent);
      copy_async(target, reinterpret_cast<const void*>(rope + lane % 2 * 16), rope != 0);
    }
  }

  // In place, and once for both products.
  template <class Stored>
  __device__ __forceinline__ void widen() const {
    auto store_wide = [](uint32_t chunk, uint2 stored) {
      const uint2 low = widen_quad<T, Stored>(stored.x), high = widen_quad<T, Stored>(stored.y);
      shared_at<uint4>(chunk) = {low.x, low.y, high.x, high.y};
    };
    const int lane = lane_id_afresh(), chunk = lane % 8;
    // The lanes that write a row's second line begin with their odd chunk, which avoids bank conflicts.
    const int line = chunk / 4;
    auto stored_at = [&](int row) { return shared_at<uint4>(address + Tile::offset(row, chunk)); };
    uint4 next = stored_at(lane / 8);
#pragma unroll
    for (int first = 0; first < kKeys; first += 4) {
      const int row = first + lane / 8;
      const uint2 even{next.x, next.y}, odd{next.z, next.w};
      __syncwarp();
      if (first + 4 < kKeys) next = stored_at(row + 4);
      const uint32_t target =
          address + Tile::offset(row, 2 * chunk % 8 + line) + line * attention::kLineStride;
      store_wide(target, line ? odd : even);
      store_wide(target ^ 16, line ? even : odd);
    }
    const uint32_t rope = rope_chunk(lane / 2, lane % 2);
    store_wide(rope, shared_at<uint2>(rope));
    __syncwarp();
  }

  // This slice's share of Q K^T.
  template <int kTiles>
  __device__ __forceinline__ void score(attention::Fragment<kKeys> (&scores)[kTiles],
                                        const QuerySlice (&queries)[kTiles]) const {
    attention::multiply_keys<Head>(scores, address, [&](int tile, int step, uint32_t (&q)[4]) {
#pragma unroll
      for (int at = 0; at < 4; ++at) q[at] = queries[tile].latent[step][at];
    });
    const int lane = lane_id_afresh();
    uint32_t k[4];
    load_matrices(k, rope_chunk(lane % 8 + lane / 16 * 8, lane / 8 % 2));
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      multiply_add<T>(scores[tile].values[0], queries[tile].rope, k[0], k[1]);
      multiply_add<T>(scores[tile].values[1], queries[tile].rope, k[2], k[3]);
    }
  }

 private:
  // One of a key's two chunks of 8 channels. Those of eight keys fall in different banks.
  __device__ __forceinline__ uint32_t rope_chunk(int key, int chunk) const {
    return address + kKeys * Tile::kRowBytes + key * 32 + (chunk ^ key / 4 % 2) * 16;
  }
};

}  // namespace kernrt::mla
