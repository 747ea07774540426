// Fills the stages: an item's queries, and then its blocks of keys. Each value warp walks the items by
// itself, and loads one group of every stage.
//
// Eight rows of one page, or of one token, come by tensor copy. Others come by cp.async, which zeroes the
// rows that the request does not own. FP8 is widened in place a step later.
#pragma once

#include "kernels/mla/hopper_storage.cuh"

namespace kernrt::mla {

using attention::KeyPlace;

template <class T, Keys kKind>
class Loader {
 public:
  __device__ Loader(const HopperArguments& arguments, Storage& storage, int warp)
      : arguments_(arguments),
        launch_(arguments.launch),
        storage_(storage),
        warp_(warp),
        next_item_(own_worker(launch_)) {}

  // The stage must be drained.
  __device__ __forceinline__ void fill(StageTurn turn) {
    const uint32_t group = storage_.address_of(turn) + warp_ * kGroupBytes;
    hopper::Barrier& landed = (kFp8 ? storage_.landed : storage_.filled)[turn.stage()];
    const Content content = blocks_left_ > 0 ? kKeys : next_item_ != kNone ? kQueries : kNothing;
    if (content == kKeys) {
      load_keys(group, landed);
      --blocks_left_, key_ += kBlockKeys;
      look_up_keys();
    } else if (content == kQueries) {
      begin_item(group, landed);
    }
    if constexpr (kFp8) {
      finish(turn.next().next());
      landing_ = content;
    }
  }

 private:
  static constexpr bool kFp8 = kKind == Keys::kFp8;

  enum Content : int32_t { kNothing, kQueries, kKeys };

  __device__ __forceinline__ void look_up_keys() {
    const int32_t key = key_ + lane_id_afresh() % kGroupRows;
    lookup_ = finder_.look_up(launch_, key, key < key_end_);
    __syncwarp();  // or ptxas would take the whole loop as divergent, and spill
  }

  __device__ __forceinline__ void begin_item(uint32_t group, hopper::Barrier& landed) {
    WorkItem item = launch_.list.items[next_item_];
    if (launch_.shape.invariant) {
      narrow_to_segment(item, next_item_, segments_done_, launch_.group.value(), launch_.config.segment_keys);
      segments_done_ = uniform(item.next == next_item_ ? segments_done_ + 1 : 0);
    }
    finder_ = {launch_, item};
    if (warp_ == 0 && cute::elect_one_sync()) storage_.items[items_begun_ % 4] = item;
    __syncwarp();
    ++items_begun_;
    next_item_ = uniform(item.next);
    key_ = uniform(item.key_begin) + warp_ * kGroupRows;
    key_end_ = uniform(item.key_end);
    blocks_left_ = uniform(blocks_of(item));
    look_up_keys();

    const int32_t skipped = own_slab(launch_) * kHopperSlabRows + warp_ * kGroupRows;
    const int32_t rows = uniform(rows_of(launch_, item)) - skipped;
    auto place_of = [&](int row) {
      return launch_.query_of(item.request.q_begin, 0, item.row_begin + skipped + row);
    };
    const KeyPlace first{uniform(place_of(0).token), uniform(place_of(0).head)};
    if (arguments_.maps_queries && rows >= kGroupRows && first.slot + kGroupRows <= launch_.group.value()) {
      if (cute::elect_one_sync()) {
        landed.arrive_and_expect_tx(kGroupBytes);
        load_box(group, arguments_.queries.latent, first, 0, landed, false, false);
        load_box(group + kRopeOffset, arguments_.queries.rope, first, 0, landed, false, false);
      }
      return __syncwarp();
    }
#pragma unroll 1
    for (int done = 0; done < kGroupRows; done += 4) {
      const int row = done + lane_id_afresh() / 8;
      const auto [token, head] = place_of(row);
      copy_row(group, row, launch_.q.at<T>(token, head), row < rows, launch_.q_pe.at<T>(token, head),
               row < rows);
    }
    mark_copying(landed);
  }

  // Eight lanes copy a row of 16-bit channels.
  template <class... Policy>
  __device__ __forceinline__ static void copy_row(uint32_t group, int row, const void* latent,
                                                  bool has_latent, const void* rope, bool has_rope,
                                                  Policy... policy) {
    const int piece = lane_id_afresh() % 8;
    const uint32_t target = opaque(group + row * kLineBytes + 16 * (piece ^ row));
#pragma unroll
    for (int chunk = 0; chunk < kLatentChunks; ++chunk)
      copy_async(target + chunk * kChunkBytes, static_cast<const uint4*>(latent) + 8 * chunk + piece,
                 has_latent, policy...);
    copy_async(target + kRopeOffset, static_cast<const uint4*>(rope) + piece, has_rope, policy...);
  }

  __device__ __forceinline__ static void mark_copying(hopper::Barrier& landed) {
    hopper::hold_for_copies(landed);
    __syncwarp();
    if (cute::elect_one_sync()) landed.arrive();
    __syncwarp();
  }

  __device__ __forceinline__ static KeyPlace in_lane(KeyPlace place, int lane) {
    return {__shfl_sync(kAllLanes, place.page, lane), __shfl_sync(kAllLanes, place.slot, lane)};
  }

  // A key on a bad page gets NaN for its rope channels alone, which spoils just the rows that see it.
  __device__ __forceinline__ const uint4* rope_row(KeyPlace place) const {
    const void* row = launch_.k_pe.at(place, 0);
    return static_cast<const uint4*>(place.slot >= 0 ? row : &attention::kNanRow);
  }

  __device__ __forceinline__ void load_keys(uint32_t group, hopper::Barrier& landed) {
    const KeyPlace own = lookup_.checked(launch_.table);
    const bool paired = arguments_.paired, leads = !paired || warp_ % 2 == own_slab(launch_);
    const bool streams = arguments_.streams;
    if (const KeyPlace last = in_lane(own, 7);
        kKind != Keys::kGathered && arguments_.maps_keys && last.slot >= 7) {
      const KeyPlace first{last.page, last.slot - 7};
      if (cute::elect_one_sync()) {
        landed.arrive_and_expect_tx(kFp8 ? kGroupBytes / 2 : kGroupBytes);
        if (leads) {
          load_box(group + (kFp8 ? kNarrowLatentOffset : 0), arguments_.keys.latent, first, 0, landed, paired,
                   streams);
          load_box(group + (kFp8 ? kNarrowRopeOffset : kRopeOffset), arguments_.keys.rope, first, 0, landed,
                   paired, streams);
        }
      }
    } else {
      copy_keys(group, own);
      mark_copying(landed);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void copy_keys(uint32_t group, KeyPlace own) const {
    const int lane = lane_id_afresh();
#pragma unroll 1
    for (int done = 0; done < kGroupRows; done += 4) {
      const int row = done + lane / 8, piece = lane % 8;
      const KeyPlace place = in_lane(own, row);
      const uint4* latent = reinterpret_cast<const uint4*>(launch_.k.at(place, 0));
      if constexpr (kFp8) {
        const uint32_t target = group + kNarrowLatentOffset + row * kLineBytes + 16 * (piece ^ row);
#pragma unroll
        for (int line = 0; line < kLatentChunks / 2; ++line)
          copy_async(target + line * kChunkBytes, latent + 8 * line + piece, place.slot >= 0);
        if (piece < 4)
          copy_async(group + narrow_rope_offset(row, piece), rope_row(place) + piece, place.slot != kNone);
      } else if (kKind == Keys::kGathered && arguments_.streams) {
        copy_row(group, row, latent, place.slot >= 0, rope_row(place), place.slot != kNone,
                 CachePolicy::streaming());
      } else {
        copy_row(group, row, latent, place.slot >= 0, rope_row(place), place.slot != kNone);
      }
    }
  }

  // Rows of 64 bytes are swizzled in pairs.
  __device__ static uint32_t narrow_rope_offset(int row, int piece) {
    return kNarrowRopeOffset + row * kLineBytes / 2 + 16 * (piece ^ row / 2);
  }

  __device__ __forceinline__ static void load_box(uint32_t target, const CUtensorMap& map, KeyPlace first,
                                                  int line, hopper::Barrier& landed, bool multicasts,
                                                  bool streams) {
    auto* barrier = reinterpret_cast<uint64_t*>(&landed);
    void* shared = __cvta_shared_to_generic(target);
    const uint64_t hint = hopper::cache_hint(streams);
    if (multicasts) {
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, barrier, 0b11, hint, shared, 0, first.slot, line,
                                             first.page);
    } else {
      cute::SM90_TMA_LOAD_4D::copy(&map, barrier, hint, shared, 0, first.slot, line, first.page);
    }
  }

  // Hands on the stage before the one whose copies have just begun. The score warps fence it for WGMMA.
  __device__ __forceinline__ void finish(StageTurn turn) const {
    if (landing_ == kNothing) return;
    storage_.landed[turn.stage()].wait(turn.parity());
    if (landing_ == kKeys) {
      with_fp8_format(launch_.shape.kv_dtype, [&]<class Stored>(Stored) {
        widen<Stored>(storage_.address_of(turn) + warp_ * kGroupBytes);
      });
    }
    storage_.filled[turn.stage()].arrive();
  }

  // A chunk overwrites only narrow ones before it.
  template <class Stored>
  __device__ __forceinline__ static void widen(uint32_t group) {
    const int lane = lane_id_afresh(), row = lane % 8, piece = lane / 8;
    const uint32_t source = group + kNarrowLatentOffset + row * kLineBytes + 16 * (piece ^ row),
                   target = group + row * kLineBytes + 16 * (2 * piece ^ row);
    uint4 next = shared_at<uint4>(source), rope;
#pragma unroll
    for (int chunk = 0; chunk <= kLatentChunks; ++chunk) {
      const uint4 narrow = next;
      if (chunk == 3) rope = shared_at<uint4>(group + narrow_rope_offset(row, piece));
      next = chunk + 1 < kLatentChunks
                 ? shared_at<uint4>((source ^ (chunk + 1) % 2 * 64) + (chunk + 1) / 2 * kChunkBytes)
                 : rope;
      if (chunk >= kLatentChunks / 2) __syncwarp();
      auto store = [&](uint32_t address, uint32_t first, uint32_t second) {
        const uint2 low = widen_quad<T, Stored>(first), high = widen_quad<T, Stored>(second);
        shared_at<uint4>(address + chunk * kChunkBytes) = {low.x, low.y, high.x, high.y};
      };
      store(target, narrow.x, narrow.y);
      store(target ^ 16, narrow.z, narrow.w);
    }
  }

  const HopperArguments& arguments_;
  const Launch& launch_;
  Storage& storage_;
  const int32_t warp_;
  int32_t next_item_, segments_done_ = 0;
  uint32_t items_begun_ = 0;
  int32_t key_ = 0, key_end_ = 0, blocks_left_ = 0;
  attention::KeyFinder<false> finder_;
  attention::KeyLookup lookup_;
  Content landing_ = kNothing;
};

}  // namespace kernrt::mla
