// Attention for tiles of 128 rows on any GPU from sm_80: prefill. A CTA follows one worker's chain of items.
//
// Each warp owns 32 rows (16 above head size 128) and sees all keys. Shared memory holds Q and one block each
// of K and V: V arrives while the warps multiply by K, and the next K while they multiply by V. The barrier
// after each wait shows the block that has arrived and frees the other.
#include "kernels/attention/kernels.cuh"
#include "kernels/attention/output.cuh"
#include "kernels/attention/tiles.cuh"

namespace kernrt::attention {
namespace {

template <class Head>
struct Storage {
  static constexpr int kTiles = Head::kDim <= 128 ? 2 : 1;  // of 16 rows, for each warp
  static constexpr int kKeys = portable_keys(Head::kDim);
  static constexpr int kWarpRows = 16 * kTiles;
  static constexpr int kWarps = kLongRows / kWarpRows;
  static constexpr int kWarpKeys = kKeys / kWarps;  // that each warp copies

  alignas(128) char q[kLongRows * Head::KeyTile::kRowBytes];
  alignas(128) char k[kKeys * Head::KeyTile::kRowBytes];
  alignas(128) char v[kKeys * Head::ValueTile::kRowBytes];
  // Here, to spare the mainloop their registers.
  WorkItem item;
  KeyFinder finder;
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
    return storage.finder.look_up(params.table, key, key < item.key_end);
  };
  auto gather_keys = [&](KeyPlace place) {
    KeyTile::template gather<S::kWarpKeys>(shared_address(storage.k), first_key,
                                           key_row<T>(params, place, item.head));
    commit_copies();
  };

  const KeyLookup first = look_up(item.key_begin);
  KeyTile::template gather<S::kWarpRows>(shared_address(storage.q), first_row,
                                         query_row<T>(params, item, first_row + lane_id_afresh()));
  KeyPlace place = first.checked(params.table);
  gather_keys(place);

  const bool has_rows = first_row < tile_rows(item, params.group.value(), kLongRows);
  const int warp_end = has_rows ? visible_to_row(params, item, first_row + S::kWarpRows - 1) : 0;
  const uint32_t q_address =
      shared_address(storage.q) + first_row * KeyTile::kRowBytes + KeyTile::rows_first();
  OnlineSoftmax<Head::kDimV> rows[S::kTiles];
  for (int key = item.key_begin; key < item.key_end; key += S::kKeys) {
    wait_for_copies<0>();
    __syncthreads();
    Head::ValueTile::template gather<S::kWarpKeys>(shared_address(storage.v), first_key,
                                                   value_row<T>(params, place, item.head));
    commit_copies();
    const KeyLookup next = look_up(key + S::kKeys);

    Fragment<S::kKeys> scores[S::kTiles];
    if (key < warp_end) {
      multiply_keys<Head>(scores, shared_address(storage.k), [&](int tile, int step, uint32_t (&q)[4]) {
        load_matrices(q, KeyTile::advance(q_address, step) + 16 * tile * KeyTile::kRowBytes);
      });
    }
    wait_for_copies<0>();
    __syncthreads();
    place = next.checked(params.table);
    if (key + S::kKeys < item.key_end) gather_keys(place);
    if (key >= warp_end) continue;

    // The warp's first row sees at most kWarpRows fewer keys than its last.
    const bool masks = key + S::kKeys > warp_end - (params.shape.causal ? S::kWarpRows : 0);
    uint32_t weights[S::kTiles][S::kKeys / 16][4];
#pragma unroll
    for (int tile = 0; tile < S::kTiles; ++tile) {
      if (masks) mask_long_rows(params, item, first_row + 16 * tile, key, scores[tile]);
      if (rows[tile].weigh(scores[tile], params.scale_log2)) rows[tile].rescale();
      pack_weights<T>(weights[tile], scores[tile]);
    }
    multiply_values<Head>(rows, weights, shared_address(storage.v));
  }

  wait_for_copies<0>();  // with no keys, Q and K are still arriving
#pragma unroll
  for (int tile = 0; tile < S::kTiles; ++tile) {
    write_long_rows<Head>(params, item, first_row + 16 * tile, rows[tile].sums,
                          rows[tile].totals(params.scale_log2));
  }
}

template <class Head>
__global__ void __launch_bounds__(Storage<Head>::kWarps* kWarpSize, Head::kDim <= 128 ? 2 : 1)
    long_queries(const __grid_constant__ RunParams params) {
  extern __shared__ __align__(128) char shared[];
  auto& storage = *reinterpret_cast<Storage<Head>*>(shared);
  const int warp = warp_id();
  wait_for_predecessor();
  const bool has_work = has_first_item(params.schedule, params.schedule.long_items[blockIdx.x]);
  if (!launches_merge(params.shape, params.config)) {
    fill_unscheduled_rows<typename Head::Element>(params, *params.schedule.header, blockIdx.x, gridDim.x);
  }
  for (int index = has_work ? static_cast<int>(blockIdx.x) : kNone; index != kNone;
       index = storage.item.next) {
    __syncthreads();
    if (threadIdx.x == 0) {
      WorkItem item = params.schedule.long_items[index];
      storage.finder = KeyFinder(params.table, item, Storage<Head>::kKeys);
      storage.item = item;
    }
    __syncthreads();
    attend(params, storage, warp);
  }
}

}  // namespace

void launch_long(const RunParams& params, const Stream& stream) {
  dispatch_head(params.shape, [&]<class Head>() {
    static_assert(sizeof(Storage<Head>) <= 99 * 1024);
    launch<long_queries<Head>>({.grid = params.config.long_workers,
                                .block = Storage<Head>::kWarps * kWarpSize,
                                .shared_bytes = sizeof(Storage<Head>)},
                               stream, params);
  });
}

}  // namespace kernrt::attention
