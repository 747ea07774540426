// The Hopper kernel's shared memory, and the producer warpgroup that fills it.
//
// Two warps load K and Q, and two load V, so that neither waits for a stage of the other. A block that lies
// wholly within the request, on pages that hold whole boxes, goes by TMA. Any other is gathered row by row
// with cp.async, which also zeroes the rows beyond the request: TMA would bring in whatever they hold.
#pragma once

#include "kernels/attention/tensor_maps.cuh"
#include "kernels/attention/tiles.cuh"
#include "kernels/common/hopper.cuh"

namespace kernrt::attention {

inline constexpr int kLoaderWarps = 2, kProducerWarps = 2 * kLoaderWarps, kConsumerWarps = kLongRows / 16;

// A consumer's rows of Q lie as one tile for each 128 bytes of them. Warp n of the pair loads those of
// consumer n.
using Line = Tile<64>;
inline constexpr int kQueryLineBytes = kConsumerRows * Line::kRowBytes;

template <class Head_>
struct HopperStorage {
  using Head = Head_;
  static constexpr int kKeys = hopper_keys(Head::kDim);
  static constexpr int kStages = Head::kDim == 64 ? 4 : Head::kDim == 128 ? 3 : 2;
  // Then the next item's Q arrives during this one.
  static constexpr bool kQueriesInRegisters = Head::kDim <= 128;
  static constexpr int kQBytes = kConsumerRows * Head::KeyTile::kRowBytes;
  static constexpr int kKBytes = kKeys * Head::KeyTile::kRowBytes,
                       kVBytes = kKeys * Head::ValueTile::kRowBytes;
  // The item that the consumers write out, the one that they work on, and two that the loader may have
  // opened.
  static constexpr int kItemSlots = 4;

  using QTurn = hopper::Turn<1>;
  using BlockTurn = hopper::Turn<kStages>;

  alignas(1024) char q[kLoaderWarps][kQBytes];
  alignas(1024) char k[kStages][kKBytes];
  alignas(1024) char v[kStages][kVBytes];
  hopper::Ring<1> q_rings[kLoaderWarps];
  hopper::Ring<kStages> k_ring, v_ring;
  WorkItem items[kItemSlots][kLoaderWarps];   // each arrives with its Q
  RowTotals ended_totals[kConsumerWarps][8];  // here, to spare the next item's first step their registers
};

template <class Storage, bool kIsKeys>
class HopperLoader {
 public:
  using Head = Storage::Head;
  using T = Head::Element;

  __device__ HopperLoader(const RunParams& params, const TensorMaps& maps, Storage& storage, int warp)
      : params_(params), maps_(maps), storage_(storage), warp_(warp) {}

  __device__ void run(int index) {
    for (item_turn_ = 0; index != kNone; ++item_turn_) {
      WorkItem item = params_.schedule.long_items[index];
      finder_ = KeyFinder<>(params_.table, item, kKeys);
      index = uniform(item.next);
      head_ = uniform(item.head);
      key_ = uniform(item.key_begin);
      key_end_ = uniform(item.key_end);
      kv_len_ = uniform(item.request.kv_len);
      wants_queries_ = kIsKeys;
      if constexpr (kIsKeys) open(item);
      // An item with no keys has one block all the same.
      key_end_ = greater(key_end_, key_ + 1);
      if (maps_.box_rows > 0) copy_blocks();
      if (key_ < key_end_) gather_blocks();
    }
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  using Rows = std::conditional_t<kIsKeys, typename Head::KeyTile, typename Head::ValueTile>;
  static constexpr int kKeys = Storage::kKeys;

  __device__ auto& ring() const { return kIsKeys ? storage_.k_ring : storage_.v_ring; }
  __device__ char* tile() const { return kIsKeys ? storage_.k[turn_.stage()] : storage_.v[turn_.stage()]; }

  // Stops at the request's last, partial block, or at a bad page. Both warps look up every box, to stop
  // together.
  __device__ void copy_blocks() {
    const int lane = lane_id_afresh(), row = lane * maps_.box_rows;
    const int column = head_ * static_cast<int32_t>((kIsKeys ? params_.k : params_.v).head_stride);
    const int end = lesser(key_end_, kv_len_ - kKeys + 1);
    auto look_up = [&](int key) {
      return finder_.look_up(params_.table, key + row, row < kKeys && key < end);
    };
    KeyLookup lookup = look_up(key_);
    while (key_ < end) {
      const KeyPlace place = lookup.checked(params_.table);
      if (__any_sync(kAllLanes, place.slot == kBadPage)) return;
      lookup = look_up(key_ + kKeys);
      ring().wait_drained(turn_);
      if (row < kKeys && lane % kLoaderWarps == warp_) {
        hopper::copy_box(tile() + row * Rows::kRowBytes, kIsKeys ? maps_.k : maps_.v,
                         {column, place.slot, 0, 0, place.page}, maps_.box_rows * Rows::kRowBytes,
                         ring().filled[turn_.stage()]);
      }
      end_block();
    }
  }

  __device__ void gather_blocks() {
    constexpr int kWarpRows = kKeys / kLoaderWarps, kGroups = ceil_div(kWarpRows, kWarpSize);
    static_assert(kWarpRows % 8 == 0);
    KeyLookup lookups[kGroups];
    auto look_up = [&](int first_key) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int key = first_key + warp_ * kWarpRows + group * kWarpSize + lane_id_afresh();
        lookups[group] = finder_.look_up(params_.table, key, key < lesser(kv_len_, key_end_));
      }
    };
    look_up(key_);
    do {
      ring().wait_drained(turn_);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const KeyPlace place = lookups[group].checked(params_.table);
        const void* source =
            kIsKeys ? key_row<T>(params_, place, head_) : value_row<T>(params_, place, head_);
        const int first_row = warp_ * kWarpRows + group * kWarpSize;
        if (group < kWarpRows / kWarpSize) {
          Rows::template gather<kWarpSize, kGatherUnroll>(shared_address(tile()), first_row, source);
        } else {
          Rows::template gather<kWarpRows % kWarpSize, kGatherUnroll>(shared_address(tile()), first_row,
                                                                      source);
        }
      }
      // Each lane answers for its own copies, as racecheck wants.
      hopper::hold_for_copies(ring().filled[turn_.stage()]);
      commit_copies();
      look_up(key_ + kKeys);
      wait_for_copies<0>();
      hopper::fence_for_wgmma();
      end_block();
    } while (key_ < key_end_);
  }

  __device__ void end_block() {
    ring().mark_filled(turn_);
    turn_ = turn_.next();
    key_ += kKeys;
    if (kIsKeys && wants_queries_) load_queries();
  }

  __device__ WorkItem& kept_item() const { return storage_.items[item_turn_ % Storage::kItemSlots][warp_]; }

  __device__ void open(const WorkItem& item) {
    if (lane_id_afresh() == 0) kept_item() = item;
    __syncwarp();
    if constexpr (!Storage::kQueriesInRegisters) {
      // The consumers will wait for this Q, which cannot be copied until they are done with the last.
#pragma unroll 1
      for (int row = lane_id_afresh(); row < kConsumerRows; row += kWarpSize) {
        if (const T* source = query_row<T>(params_, item, warp_ * kConsumerRows + row))
          prefetch_row<Head::kDim>(source);
      }
    }
  }

  // After the item's first block, whose stage may be free sooner.
  __device__ void load_queries() {
    wants_queries_ = false;
    const auto turn = Storage::QTurn::after(item_turn_);
    auto& ring = storage_.q_rings[warp_];
    const WorkItem& item = kept_item();
    const int first_row = warp_ * kConsumerRows;
    const auto first = params_.query_of(item.request.q_begin, head_, item.row_begin + first_row);
    const auto last =
        params_.query_of(item.request.q_begin, head_, item.row_begin + first_row + kConsumerRows - 1);
    const bool boxed = maps_.has_q && params_.holds(item.request, last);
    ring.wait_drained(turn);
    if (boxed) {
      if (lane_id_afresh() == 0)
        hopper::copy_box(storage_.q[warp_], maps_.q, {0, first.head, first.token, 0, 0}, Storage::kQBytes,
                         ring.filled[0]);
    } else {
#pragma unroll 1
      for (int row = 0; row < kConsumerRows; row += kWarpSize) {
        Line::gather<kWarpSize, kGatherUnroll, Head::kDim / 64, kQueryLineBytes>(
            shared_address(storage_.q[warp_]), row,
            query_row<T>(params_, item, first_row + row + lane_id_afresh()));
      }
      hopper::hold_for_copies(ring.filled[0]);
    }
    ring.mark_filled(turn);
  }

  static constexpr int kGatherUnroll = 2;  // more would take registers from the consumers

  const RunParams& params_;
  const TensorMaps& maps_;
  Storage& storage_;
  int warp_;  // of the pair
  uint32_t item_turn_;
  Storage::BlockTurn turn_;
  KeyFinder<> finder_;
  int head_, key_, key_end_, kv_len_;
  bool wants_queries_;
};

}  // namespace kernrt::attention
