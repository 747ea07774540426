// Latent attention on any GPU from sm_80. A CTA follows one worker's chain of items, on a slab of 16 or 32 of
// their rows.
//
// Its four warps divide the channels. Each keeps its slice of the queries and of the sums in registers, and
// streams its slice of the keys through stages of its own. They meet once in each step, to add up their
// shares of the scores, and then all take the same softmax. A row's arithmetic is the same in either size of
// slab.
#include "kernels/mla/endings.cuh"
#include "kernels/mla/portable_slice.cuh"

namespace kernrt::mla {
namespace {

constexpr int kThreads = kSlices * kWarpSize;

// For a slab of kTiles times 16 rows.
template <class T, int kTiles>
struct Storage {
  static constexpr int kKeys = KeySlice<T>::kKeys, kStages = kTiles == 1 ? 4 : 3;
  using Shares = float4[kSlices][kTiles][kKeys / 8][kWarpSize];

  alignas(128) char keys[kStages][kSlices][KeySlice<T>::kBytes];
  Shares shares[2];  // steps take them in turn, so that one barrier is enough
  RowEnding endings[kTiles][16];
  // Here, to spare the mainloop their registers.
  WorkItem item;
  attention::KeyFinder<false> finder;
  attention::KeyRange unmasked;
  int32_t segments_done;
};

// Turns each warp's share of the scores into their sum. Addition commutes, so all get the same bits.
template <int kTiles, int kKeys, class Shares>
__device__ __forceinline__ void add_shares(Fragment<kKeys> (&scores)[kTiles], Shares& shares, int slice) {
  static_assert(kSlices == 4);
  const int lane = lane_id_afresh();
  auto each = [&](auto body) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int group = 0; group < kKeys / 8; ++group) body(scores[tile].values[group], tile, group);
    }
  };
  each([&](float (&own)[4], int tile, int group) {
    shares[slice][tile][group][lane] = {own[0], own[1], own[2], own[3]};
  });
  __syncthreads();
  each([&](float (&own)[4], int tile, int group) {
    const float4 a = shares[slice ^ 1][tile][group][lane], b = shares[slice ^ 2][tile][group][lane],
                 c = shares[slice ^ 3][tile][group][lane];
    own[0] = (own[0] + a.x) + (b.x + c.x);
    own[1] = (own[1] + a.y) + (b.y + c.y);
    own[2] = (own[2] + a.z) + (b.z + c.z);
    own[3] = (own[3] + a.w) + (b.w + c.w);
  });
}

template <class T, int kTiles>
__device__ __forceinline__ void attend(const Launch& launch, Storage<T, kTiles>& storage, int worker,
                                       int first_row, int slice, float scale_log2) {
  constexpr int kKeys = Storage<T, kTiles>::kKeys, kStages = Storage<T, kTiles>::kStages;
  const WorkItem& item = storage.item;
  auto keys_in = [&](int stage) { return KeySlice<T>{shared_address(storage.keys[stage][slice])}; };
  auto look_up = [&](int key) {
    key += lane_id_afresh() % kKeys;
    return storage.finder.look_up(launch, key, key < item.key_end);
  };
  const bool fp8 = is_fp8(launch.shape.kv_dtype);

  attention::KeyLookup first_lookups[kStages];
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage)
    first_lookups[stage] = look_up(item.key_begin + stage * kKeys);
  QuerySlice queries[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile)
    queries[tile].template load<T>(launch, item, first_row + 16 * tile, slice);
  attention::KeyLookup lookup = look_up(item.key_begin + kStages * kKeys);
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    if (item.key_begin + stage * kKeys < item.key_end)
      keys_in(stage).gather(KeySource(launch, first_lookups[stage], slice), fp8);
    commit_copies();
  }

  attention::OnlineSoftmax<kSliceLatent> rows[kTiles];
  for (int key = uniform(item.key_begin), stage = 0; key < item.key_end;
       key += kKeys, stage = stage + 1 < kStages ? stage + 1 : 0) {
    const KeySlice<T> keys = keys_in(stage);
    wait_for_copies<kStages - 1>();
    __syncwarp();
    if (fp8)
      with_fp8_format(launch.shape.kv_dtype, [&]<class Stored>(Stored) { keys.template widen<Stored>(); });

    Fragment<kKeys> scores[kTiles];
    keys.score(scores, queries);
    add_shares(scores, storage.shares[(key & kKeys) != 0], slice);
    uint32_t weights[kTiles][kKeys / 16][4];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      attention::mask_scores<false>(launch, item, first_row + 16 * tile, storage.unmasked, key, scores[tile]);
      if (rows[tile].weigh(scores[tile], scale_log2)) rows[tile].rescale();
      attention::pack_weights<T>(weights[tile], scores[tile]);
    }
    attention::multiply_values<typename KeySlice<T>::Head>(rows, weights, keys.address);

    if (key + kStages * kKeys < item.key_end) {
      const KeySource source(launch, lookup, slice);
      lookup = look_up(key + (kStages + 1) * kKeys);  // before the copies, since loads return in order
      __syncwarp();
      keys.gather(source, fp8);
    }
    commit_copies();
  }

#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (slice != tile) continue;
    const RowTotal total = rows[tile].own_total(scale_log2);
    const int lane = lane_id_afresh(), row = lane / 4 + lane % 2 * 8;
    if (lane % 4 < 2)
      storage.endings[tile][row] = end_row(launch, item, worker, first_row + 16 * tile + row, total);
  }
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    store_rows<T>(launch, item, worker, first_row + 16 * tile, slice * kSliceLatent, storage.endings[tile],
                  rows[tile].sums);
  }
}

template <class T, int kTiles>
__global__ void __launch_bounds__(kThreads, 2) portable(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(128) char shared[];
  auto& storage = *reinterpret_cast<Storage<T, kTiles>*>(shared);
  const int worker = launch.slabs.quotient(blockIdx.x),
            first_row = launch.slabs.remainder(blockIdx.x) * 16 * kTiles, slice = warp_id();
  wait_for_predecessor();
  const bool has_work = attention::has_first_item(launch.schedule, launch.list.items[worker]);
  const float scale_log2 = launch.score_scale();
  if (!launch.list.is_merged)
    attention::fill_unscheduled_rows<T>(launch, *launch.schedule.header, blockIdx.x, gridDim.x);
  if (threadIdx.x == 0) storage.segments_done = 0;
  for (int index = has_work ? worker : kNone; index != kNone; index = storage.item.next) {
    __syncthreads();
    if (threadIdx.x == 0) {
      WorkItem item = launch.list.items[index];
      storage.finder = attention::KeyFinder<false>(launch, item);
      if (launch.shape.invariant && first_row < rows_of(launch, item)) {
        narrow_to_segment(item, index, storage.segments_done, launch.group.value(),
                          launch.config.segment_keys);
        storage.segments_done = item.next == index ? storage.segments_done + 1 : 0;
      }
      storage.unmasked = attention::unmasked_keys<false>(launch, item, first_row);  // later rows see no fewer
      storage.item = item;
    }
    __syncthreads();
    if (first_row < rows_of(launch, storage.item))
      attend(launch, storage, worker, first_row, slice, scale_log2);
  }
}

template <class T, int kTiles>
void launch_slabs(const Launch& launch, const Stream& stream) {
  static_assert(sizeof(Storage<T, kTiles>) <= kPortableSharedBytes);
  kernrt::launch<portable<T, kTiles>>({.grid = launch.list.workers * launch.slabs.value(),
                                       .block = kThreads,
                                       .shared_bytes = sizeof(Storage<T, kTiles>)},
                                      stream, launch);
}

}  // namespace

void launch_portable(const Launch& launch, const Stream& stream) {
  dispatch_16bit(launch.shape.dtype, [&]<class T>() {
    portable_slab_rows(launch.shape) == 16 ? launch_slabs<T, 1>(launch, stream)
                                           : launch_slabs<T, 2>(launch, stream);
  });
}

}  // namespace kernrt::mla
