// Attention for tiles of 128 rows on any GPU from sm_80: prefill. A CTA follows one worker's chain of items.
//
// Each warp owns 32 rows and sees all keys. Above head size 128 it owns 16, and keeps them in registers so
// that K and V can have Q's shared memory. There are two stages of K and V: one barrier in each step shows
// the block that has arrived, and frees the other stage for the next. Before it, each warp widens and rotates
// the rows that it has copied.
#pragma once

#include "kernels/attention/fold.cuh"
#include "kernels/attention/kernels.cuh"
#include "kernels/attention/output.cuh"
#include "kernels/attention/tiles.cuh"
#include "kernels/attention/variant.cuh"

namespace kernrt::attention {

namespace {

template <class Head>
struct Storage {
  static constexpr int kTiles = Head::kDim <= 128 ? 2 : 1;  // of 16 rows, for each warp
  static constexpr int kKeys = portable_keys(Head::kDim);
  static constexpr int kWarpRows = 16 * kTiles;
  static constexpr int kWarps = kLongRows / kWarpRows;
  static constexpr int kWarpKeys = kKeys / kWarps;  // that each warp copies

  static constexpr bool kWeighsLast = Head::kDim != 128;  // which has no registers for it
  static constexpr bool kQueriesInRegisters = kTiles == 1;
  static constexpr int kQBytes = kLongRows * Head::KeyTile::kRowBytes,
                       kKBytes = kKeys * Head::KeyTile::kRowBytes;
  static constexpr int kStageBytes = kKBytes + kKeys * Head::ValueTile::kRowBytes;
  static constexpr int kFirstStage = kQueriesInRegisters ? 0 : kQBytes;

  alignas(128) char tiles[kFirstStage + 2 * kStageBytes];
  // Here, to spare the mainloop their registers.
  WorkItem item;
  KeyFinder<Head::kGeneral> finder;
  KeyRange unmasked[kWarps];
  int32_t segments_done;
};

template <class Head>
__device__ __forceinline__ void attend(const RunParams& params, Storage<Head>& storage, int warp) {
  using S = Storage<Head>;
  using T = Head::Element;
  using KeyTile = Head::KeyTile;
  const WorkItem& item = storage.item;
  const int first_row = warp * S::kWarpRows, first_key = warp * S::kWarpKeys;
  auto look_up = [&](int key) {
    key += first_key + lane_id_afresh() % S::kWarpKeys;
    return storage.finder.look_up(params, key, key >= item.request.first_key && key < item.key_end);
  };
  const bool widens = Head::kGeneral && kMayWiden && is_fp8(params.shape.kv_dtype);
  using ValueTile = Head::ValueTile;
  const uint32_t tiles = shared_address(storage.tiles);
  KeyLookup lookup = look_up(item.key_begin);
  auto gather_block = [&](int key, int stage) {
    const KeyPlace place = lookup.checked(params.table);
    lookup = look_up(key + S::kKeys);  // before the copies, since loads return in order
    const uint32_t k_tile = tiles + S::kFirstStage + stage * S::kStageBytes;
    const void *k = key_row(params, place, item.head), *v = value_row(params, place, item.head);
    if (widens) {
      KeyTile::template gather_fp8<S::kWarpKeys, 1>(k_tile, first_key, k, params.k.row_bytes);
      ValueTile::template gather_fp8<S::kWarpKeys, 1>(k_tile + S::kKBytes, first_key, v, params.v.row_bytes);
    } else {
      KeyTile::template gather<S::kWarpKeys>(k_tile, first_key, k, params.k.row_bytes);
      ValueTile::template gather<S::kWarpKeys>(k_tile + S::kKBytes, first_key, v, params.v.row_bytes);
    }
    commit_copies();
  };

  uint32_t queries[Head::kDim / 16][4];
  if constexpr (!S::kQueriesInRegisters) {
    KeyTile::template gather<S::kWarpRows>(tiles, first_row,
                                           query_row<T>(params, item, first_row + lane_id_afresh()),
                                           2 * params.shape.head_dim);
  }
  gather_block(item.key_begin, 0);
  if constexpr (S::kQueriesInRegisters) load_query_tile<Head>(queries, params, item, first_row);

  const bool has_rows = first_row < tile_rows(item, params.group.value(), kLongRows);
  const int seen_end = end_of_seen_keys<Head::kGeneral, S::kWarpRows>(params, item, first_row);
  const KeyRange seen_by_all = keys_seen_by_all<Head::kGeneral, S::kWarpRows>(params, item, first_row);
  if (lane_id_afresh() == 0) storage.unmasked[warp] = seen_by_all;
  const int warp_end = uniform(has_rows ? seen_end : 0);
  OnlineSoftmax<Head::kDimV> rows[S::kTiles];
  for (int key = uniform(item.key_begin), stage = 0; key < item.key_end; key += S::kKeys, stage ^= 1) {
    const uint32_t k_tile = tiles + S::kFirstStage + stage * S::kStageBytes;
    wait_for_copies<0>();
    if (widens) {
      KeyTile::template widen<T, S::kWarpKeys>(k_tile, first_key, params.shape.kv_dtype);
      ValueTile::template widen<T, S::kWarpKeys>(k_tile + S::kKBytes, first_key, params.shape.kv_dtype);
    }
    if (Head::kGeneral && kMayRotate && params.shape.rotates)
      rotate_keys<Head, S::kWarpKeys>(params, item, k_tile, first_key, key + first_key);
    __syncthreads();
    // Two warps of a CTA that share a scheduler do this at different times, so that one's products go on.
    const bool has_next = key + S::kKeys < item.key_end,
               gathers_late = S::kWarps > 4 && warp >= 4 && key < warp_end;
    if (has_next && !gathers_late) gather_block(key + S::kKeys, stage ^ 1);
    if (key >= warp_end) continue;

    Fragment<S::kKeys> scores[S::kTiles];
    multiply_keys<Head>(scores, k_tile, [&](int tile, int step, uint32_t (&q)[4]) {
      if constexpr (S::kQueriesInRegisters) {
#pragma unroll
        for (int i = 0; i < 4; ++i) q[i] = queries[step][i];
      } else {
        const uint32_t address = tiles + first_row * KeyTile::kRowBytes + KeyTile::rows_first();
        load_matrices(q, KeyTile::advance(address, step) + 16 * tile * KeyTile::kRowBytes);
      }
    });

    if (has_next && gathers_late) gather_block(key + S::kKeys, stage ^ 1);
    float offsets[S::kTiles][2];
#pragma unroll
    for (int tile = 0; tile < S::kTiles; ++tile) {
      if (Head::kGeneral && params.adjusts_scores)
        adjust_scores(params, item, first_row + 16 * tile, key, scores[tile]);
      vary_scores(params, item, first_row + 16 * tile, key, scores[tile]);
      mask_scores<Head::kGeneral>(params, item, first_row + 16 * tile, storage.unmasked[warp], key,
                                  scores[tile]);
      const bool moved = rows[tile].move_peaks(scores[tile], params.scale_log2, offsets[tile]);
      if (!S::kWeighsLast) rows[tile].exponentiate(scores[tile], params.scale_log2, offsets[tile]);
      if (moved) rows[tile].rescale();
    }
    // After all the branches, so that these fill the gaps between products.
    uint32_t weights[S::kTiles][S::kKeys / 16][4];
#pragma unroll
    for (int tile = 0; tile < S::kTiles; ++tile) {
      if (S::kWeighsLast) rows[tile].exponentiate(scores[tile], params.scale_log2, offsets[tile]);
      pack_weights<T>(weights[tile], scores[tile]);
    }
    multiply_values<Head>(rows, weights, k_tile + S::kKBytes);
  }

  wait_for_copies<0>();  // with no keys, the first block is still arriving
#pragma unroll
  for (int tile = 0; tile < S::kTiles; ++tile) {
    const RowTotal total = rows[tile].own_total(params.scale_log2);
    if (is_segment<Head>(params, item)) {
      end_segment<Head>(params, item, first_row + 16 * tile, total, rows[tile].sums);
      continue;
    }
    const float factor = end_long_row(params, item, first_row + 16 * tile, total);
    write_long_rows<Head>(params, item, first_row + 16 * tile, rows[tile].sums,
                          {__shfl_sync(kAllLanes, factor, 0, 4), __shfl_sync(kAllLanes, factor, 1, 4)});
  }
}

template <class Head>
__global__ void __launch_bounds__(Storage<Head>::kWarps* kWarpSize, Head::kDim <= 128 ? 2 : 1)
    long_queries(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(128) char shared[];
  auto& storage = *reinterpret_cast<Storage<Head>*>(shared);
  const int warp = warp_id();
  wait_for_predecessor();
  const bool has_work = has_first_item(params.schedule, params.schedule.long_items[blockIdx.x]);
  if (!launches_merge(params.shape, params.config)) {
    fill_unscheduled_rows<typename Head::Element>(params, *params.schedule.header, blockIdx.x, gridDim.x);
  }
  if (Head::kGeneral && threadIdx.x == 0) storage.segments_done = 0;
  for (int index = has_work ? static_cast<int>(blockIdx.x) : kNone; index != kNone;
       index = storage.item.next) {
    __syncthreads();
    if (threadIdx.x == 0) {
      WorkItem item = params.schedule.long_items[index];
      storage.finder = KeyFinder<Head::kGeneral>(params, item);
      if (Head::kGeneral && kMayBeInvariant && params.shape.invariant) {
        narrow_to_segment(item, index, storage.segments_done, params.group.value(),
                          params.config.segment_keys);
        storage.segments_done = item.next == index ? storage.segments_done + 1 : 0;
      }
      storage.item = item;
    }
    if (Variant::kLimitsKeys && warp == 0) {
      __syncwarp();
      WorkItem item = storage.item;
      narrow_to_seen_keys(params, item, kLongRows, Storage<Head>::kKeys);
      __syncwarp();
      if (threadIdx.x == 0) storage.item = item;
    }
    __syncthreads();
    attend(params, storage, warp);
  }
}

}  // namespace

template <Flavour kFlavour>
void launch_long(const KernelParams& params, const Stream& stream) {
  dispatch_head<kFlavour, pass_columns(false)>(params.shape, [&]<class Head>() {
    static_assert(sizeof(Storage<Head>) <= 99 * 1024);
    launch<long_queries<Head>>({.grid = params.config.long_workers,
                                .block = Storage<Head>::kWarps * kWarpSize,
                                .shared_bytes = sizeof(Storage<Head>)},
                               stream, params);
  });
}

}  // namespace kernrt::attention
