// The producer warps that load Q, K and V for the Hopper kernels.
//
// Some load K and Q, and as many load V, so that neither waits for a stage of the other. A block that lies
// wholly within the request, on pages that hold whole boxes, goes by TMA. Any other is gathered row by row
// with cp.async, which also zeroes the rows beyond the request: TMA would bring in whatever they hold.
// Blocks that must be widened or rotated are gathered too, and changed in place.
#pragma once

#include "kernels/attention/hopper_storage.cuh"
#include "kernels/attention/variant.cuh"

namespace kernrt::attention {

template <class Storage, bool kIsKeys>
class HopperLoader {
 public:
  using Head = Storage::Head;
  using T = Head::Element;
  using Query = std::conditional_t<Head::kFp8, uint8_t, T>;

  __device__ HopperLoader(const RunParams& params, const TensorMaps& maps, Storage& storage, int warp)
      : params_(params), maps_(maps), storage_(storage), warp_(warp) {}

  __device__ void run(int index) {
    int segments_done = 0;
    for (item_turn_ = 0; index != kNone; ++item_turn_) {
      WorkItem item = params_.schedule.long_items[index];
      finder_ = Finder(params_, item);
      if (kChangesBlocks && kMayBeInvariant && params_.shape.invariant) {
        keeps_queries_ = segments_done > 0;
        narrow_to_segment(item, index, segments_done, params_.group.value(), params_.config.segment_keys);
        segments_done = uniform(item.next == index ? segments_done + 1 : 0);
      }
      narrow_to_seen_keys(params_, item, kLongRows, kKeys);
      index = uniform(item.next);
      head_ = uniform(item.head);
      key_ = uniform(item.key_begin);
      key_end_ = uniform(item.key_end);
      first_key_ = uniform(item.request.first_key);
      kv_len_ = uniform(item.request.kv_len);
      wants_queries_ = kIsKeys && warp_ < Storage::consumers(params_);
      if constexpr (kIsKeys) for_each_consumer([&](int consumer) { open(item, consumer); });
      // An item with no keys has one block all the same.
      key_end_ = greater(key_end_, key_ + 1);
      do {
        if (maps_.box_rows > 0 && key_ >= first_key_) copy_blocks();
        if (key_ < key_end_) gather_blocks();
      } while (key_ < key_end_);
    }
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  using Rows = std::conditional_t<kIsKeys, typename Head::KeyTile, typename Head::ValueTile>;
  static constexpr int kKeys = Storage::kKeys, kWarps = Storage::kLoaderWarps;
  static constexpr bool kChangesBlocks = Head::kGeneral && !Head::kFp8;
  using Finder = KeyFinder<kChangesBlocks>;

  __device__ const KvArray& array() const { return kIsKeys ? params_.k : params_.v; }
  __device__ auto& ring() const {
    if constexpr (kIsKeys) {
      return storage_.k_ring;
    } else {
      return storage_.v_ring;
    }
  }
  __device__ char* tile() const { return kIsKeys ? storage_.k[turn_.stage()] : storage_.v[turn_.stage()]; }

  // Stops at the request's last, partial block, or near a bad page. A lane looks up one box, and so the warp
  // several blocks at once. All warps look up every box, to stop together.
  __device__ void copy_blocks() {
    const int lane = lane_id_afresh(), span = kWarpSize * maps_.box_rows / kKeys * kKeys;
    const int column = head_ * static_cast<int32_t>(array().head_stride >> 1);
    const int end = key_ + round_up(greater(0, lesser(key_end_, kv_len_ - kKeys + 1) - key_), kKeys);
    const int lane_row = lane * maps_.box_rows;
    auto look_up = [&](int key) {
      return finder_.look_up(params_, key + lane_row, lane_row < span && key + lane_row < end);
    };
    KeyLookup lookup = look_up(key_);
    while (key_ < end) {
      const KeyPlace place = lookup.checked(params_.table);
      if (__any_sync(kAllLanes, place.slot == kBadPage)) return;
      lookup = look_up(key_ + span);
      const int span_end = lesser(end, key_ + span);
      for (int row = lane_row; key_ < span_end; row -= kKeys) {
        ring().wait_drained(turn_);

        if (lane % kWarps == warp_ && row >= 0 && row < kKeys) {
          hopper::copy_box(tile() + row * Rows::kRowBytes, kIsKeys ? maps_.k : maps_.v,
                           {column, place.slot, 0, 0, place.page}, maps_.box_rows * Rows::kRowBytes,
                           ring().filled[turn_.stage()], /*read_once=*/Storage::consumers(params_) == 1);
        }
        end_block();
      }
    }
  }

  // Stops after one block where TMA can go on.
  __device__ void gather_blocks() {
    constexpr int kWarpRows = kKeys / kWarps, kGroups = ceil_div(kWarpRows, kWarpSize);
    static_assert(kWarpRows % 8 == 0);
    KeyLookup lookups[kGroups];
    auto look_up = [&](int first_key) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int key = first_key + warp_ * kWarpRows + group * kWarpSize + lane_id_afresh();
        lookups[group] = finder_.look_up(params_, key, key >= first_key_ && key < lesser(kv_len_, key_end_));
      }
    };
    look_up(key_);
    do {
      ring().wait_drained(turn_);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const KeyPlace place = lookups[group].checked(params_.table);
        const void* source = kIsKeys ? key_row(params_, place, head_) : value_row(params_, place, head_);
        const int first_row = warp_ * kWarpRows + group * kWarpSize;
        if (group < kWarpRows / kWarpSize) {
          gather_rows<kWarpSize>(first_row, source);
        } else {
          gather_rows<kWarpRows % kWarpSize>(first_row, source);
        }
      }
      // Each lane answers for its own copies, as racecheck wants.
      hopper::hold_for_copies(ring().filled[turn_.stage()]);
      commit_copies();
      look_up(key_ + kKeys);
      wait_for_copies<0>();
      if (widens())
        Rows::template widen<T, kWarpRows>(shared_address(tile()), warp_ * kWarpRows, params_.shape.kv_dtype);
      if (kChangesBlocks && kIsKeys && kMayRotate && params_.shape.rotates)
        rotate_keys<Head, kWarpRows>(params_, kept_item(warp_), shared_address(tile()), warp_ * kWarpRows,
                                     key_ + warp_ * kWarpRows);
      hopper::fence_for_wgmma();
      end_block();
    } while (key_ < key_end_ && maps_.box_rows == 0);
  }

  __device__ bool widens() const { return kChangesBlocks && kMayWiden && is_fp8(params_.shape.kv_dtype); }

  template <int kRows>
  __device__ void gather_rows(int first_row, const void* source) const {
    if (widens())
      return Rows::template gather_fp8<kRows, kGatherUnroll>(shared_address(tile()), first_row, source,
                                                             array().row_bytes);
    Rows::template gather<kRows, kGatherUnroll>(shared_address(tile()), first_row, source, array().row_bytes);
  }

  __device__ void end_block() {
    ring().mark_filled(turn_);
    turn_ = turn_.next();
    key_ += kKeys;
    if (!kIsKeys || !wants_queries_) return;
    wants_queries_ = false;
    for_each_consumer([&](int consumer) { load_queries(consumer); });
  }

  // Those whose Q this warp loads.
  template <class Body>
  __device__ __forceinline__ void for_each_consumer(Body body) {
    if constexpr (kWarps == kConsumers) {
      body(warp_);
    } else {
#pragma unroll 1
      for (int consumer = 0; consumer < kConsumers; ++consumer) body(consumer);
    }
  }

  __device__ WorkItem& kept_item(int consumer) const {
    return storage_.items[item_turn_ % Storage::kItemSlots][consumer];
  }

  __device__ int query_bytes() const { return params_.shape.head_dim * sizeof(Query); }

  __device__ void open(const WorkItem& item, int consumer) {
    if (lane_id_afresh() == 0) kept_item(consumer) = item;
    __syncwarp();
    if constexpr (!Storage::kQueriesInRegisters && Storage::kQStages == 1) {
// The consumers will wait for this Q, which cannot be copied until they are done with the last.
#pragma unroll 1
      for (int row = lane_id_afresh(); row < kConsumerRows; row += kWarpSize) {
        if (const Query* source = query_row<Query>(params_, item, consumer * kConsumerRows + row))
          prefetch_row<Head::KeyTile::kRowBytes>(source, query_bytes());
      }
    }
  }

  // After the item's first block, whose stage may be free sooner.
  __device__ void load_queries(int consumer) {
    const auto turn = Storage::QTurn::after(item_turn_);
    auto& ring = storage_.q_rings[consumer];
    if constexpr (Storage::kQStages == 1 && !Storage::kQueriesInRegisters) note_rows(consumer);
    ring.wait_drained(turn);
    if (!kChangesBlocks || !keeps_queries_) copy_queries(consumer);
    if constexpr (Storage::kQStages > 1 || Storage::kQueriesInRegisters) note_rows(consumer);
    Head::kFp8 ? ring.mark_filled_by_lanes(turn) : ring.mark_filled(turn);
  }

  __device__ void copy_queries(int consumer) {
    const auto turn = Storage::QTurn::after(item_turn_);
    auto& ring = storage_.q_rings[consumer];
    const WorkItem& item = kept_item(consumer);
    const int first_row = consumer * kConsumerRows;
    const auto first = params_.query_of(item.request.q_begin, head_, item.row_begin + first_row);
    const auto last =
        params_.query_of(item.request.q_begin, head_, item.row_begin + first_row + kConsumerRows - 1);
    const bool boxed = maps_.has_q && params_.holds(item.request, last);
    if (boxed) {
      if (lane_id_afresh() == 0)
        hopper::copy_box(storage_.q[consumer][turn.stage()], maps_.q, {0, first.head, first.token, 0, 0},
                         Storage::kQBytes, ring.filled[turn.stage()]);
    } else {
#pragma unroll 1
      for (int row = 0; row < kConsumerRows; row += kWarpSize) {
        Line::gather<kWarpSize, kGatherUnroll, Head::KeyTile::kRowBytes / 128, kQueryLineBytes>(
            shared_address(storage_.q[consumer][turn.stage()]), row,
            query_row<Query>(params_, item, first_row + row + lane_id_afresh()), query_bytes());
      }
      hopper::hold_for_copies(ring.filled[turn.stage()]);
    }
  }

  // The consumers have no time to spare, and this warp has.
  __device__ void note_rows(int consumer) {
    const int lane = lane_id_afresh();
#pragma unroll 1
    for (int first = consumer * kConsumerRows; first < (consumer + 1) * kConsumerRows; first += kWarpSize) {
      if constexpr (Head::kFp8) {
        const int head = params_.query_of(0, head_, kept_item(consumer).row_begin + first + lane).head;
        const float scale = params_.scoring.factor(head, head_) * (kLog2E * kLevelsInOctave);
        float2& pair = storage_.row_scales[item_turn_ % Storage::kItemSlots][(first + lane) / 16][lane % 8];
        (&pair.x)[lane / 8 % 2] = scale < kLeastScale ? kLeastScale : scale;
      }
      const KeyRange keys = unmasked_keys<Head::kGeneral>(params_, kept_item(consumer), first + lane);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const KeyRange common = common_keys(keys, lane / 16 == half);
        if (lane == 0) storage_.unmasked[item_turn_ % Storage::kItemSlots][first / 16 + half] = common;
      }
    }
  }

  static constexpr int kGatherUnroll = 2;  // more would take registers from the consumers

  const RunParams& params_;
  const TensorMaps& maps_;
  Storage& storage_;
  int warp_;  // of those for this operand
  uint32_t item_turn_;
  std::conditional_t<kIsKeys, typename Storage::KTurn, typename Storage::VTurn> turn_;

  Finder finder_;
  int head_, key_, key_end_, first_key_, kv_len_;
  bool wants_queries_;
  bool keeps_queries_ = false;  // from the segment before
};

}  // namespace kernrt::attention
