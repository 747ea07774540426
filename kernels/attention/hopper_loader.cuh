// The Hopper kernel's shared memory, and the producer warpgroup that fills it.
//
// A block of keys is loaded in units of 16, dealt among the four warps. A unit that lies wholly within the
// request, on pages that hold whole boxes, goes by TMA. Any other is gathered row by row with cp.async, which
// also zeroes the rows beyond the request: TMA would bring in whatever they hold.
#pragma once

#include "kernels/attention/tiles.cuh"
#include "kernels/common/hopper.cuh"

namespace kernrt::attention {

inline constexpr int kUnitKeys = 16;
inline constexpr int kProducerWarps = 4, kConsumerWarps = kLongRows / 16;

struct TensorMaps {
  // Axes: (head and column, slot, 128-byte line, group of 8 slots, page), so that a box lands as Tile has it.
  CUtensorMap k, v;
  int32_t box_rows;  // 8 or 16; 0 if there are no maps
};

template <class Head_, int kKeys_, int kStages_, bool kQueriesInRegisters_>
struct HopperStorage {
  using Head = Head_;
  static constexpr int kKeys = kKeys_, kStages = kStages_;
  static constexpr bool kQueriesInRegisters = kQueriesInRegisters_;
  static constexpr int kQBytes = kLongRows * Head::KeyTile::kRowBytes;
  static constexpr int kKBytes = kKeys * Head::KeyTile::kRowBytes,
                       kVBytes = kKeys * Head::ValueTile::kRowBytes;
  // With two, the next item's Q arrives during this one.
  static constexpr int kQStages =
      !kQueriesInRegisters && 2 * kQBytes + kStages * (kKBytes + kVBytes) <= 224 * 1024 ? 2 : 1;
  // The consumers may still be writing out the item before the one whose Q they hold.
  static constexpr int kItemSlots = 4;

  alignas(1024) char q[kQStages][kQBytes];
  alignas(1024) char k[kStages][kKBytes];
  alignas(1024) char v[kStages][kVBytes];
  hopper::Ring<kQStages> q_ring;
  hopper::Ring<kStages> k_ring, v_ring;
  WorkItem items[kItemSlots];  // each arrives with its Q
};

template <class Storage>
class HopperLoader {
 public:
  using Head = Storage::Head;
  using T = Head::Element;

  __device__ HopperLoader(const RunParams& params, const TensorMaps& maps, Storage& storage, int warp)
      : params_(params), maps_(maps), storage_(storage), warp_(warp) {}

  __device__ void run(int index) {
    for (uint32_t item_turn = 0; index != kNone; ++item_turn) {
      WorkItem item = params_.schedule.long_items[index];
      const int64_t origin = uniform(find_keys(params_.table, item, Storage::kKeys));
      const int head = uniform(item.head), kv_len = uniform(item.request.kv_len),
                key_end = uniform(item.key_end);
      int key = uniform(item.key_begin);
      index = uniform(item.next);
      KeyLookup lookups[kUnitsPerWarp];
      auto look_up = [&] {
#pragma unroll
        for (int turn = 0; turn < kUnitsPerWarp; ++turn) {
          // Up to the request's end and not the item's, so that the blocks on a causal diagonal go by TMA.
          lookups[turn] =
              KeyLookup(params_.table, origin, key + first_row(turn) + lane_id_afresh() % kUnitKeys, kv_len);
        }
      };
      look_up();
      load_queries(item, item_turn);

      do {
        KeyPlace places[kUnitsPerWarp];
#pragma unroll
        for (int turn = 0; turn < kUnitsPerWarp; ++turn) places[turn] = lookups[turn].checked(params_.table);
        load_block<true>(places, head);
        load_block<false>(places, head);
        ++block_turn_;
        key += Storage::kKeys;
        if (key < key_end) look_up();
      } while (key < key_end);
    }
    wait_for_copies<0>();
  }

 private:
  static constexpr int kGatherUnroll = 1;  // more would take registers from the consumers
  static constexpr int kUnitsPerWarp = ceil_div(Storage::kKeys / kUnitKeys, kProducerWarps);

  __device__ int first_row(int turn) const { return (turn * kProducerWarps + warp_) * kUnitKeys; }

  __device__ void load_queries(const WorkItem& item, uint32_t turn) {
    constexpr int kRows = kLongRows / kProducerWarps;
    const T* source = query_row<T>(params_, item, warp_ * kRows + lane_id_afresh());
    auto& ring = storage_.q_ring;
    ring.wait_drained(turn);
    if (threadIdx.x == 0) storage_.items[turn % Storage::kItemSlots] = item;
    Head::KeyTile::template gather<kRows, kGatherUnroll>(shared_address(storage_.q[ring.stage(turn)]),
                                                         warp_ * kRows, source);
    hopper::hold_for_copies(ring.filled[ring.stage(turn)]);
    ring.mark_filled(turn);
  }

  template <bool kIsKeys>
  __device__ void load_block(const KeyPlace (&places)[kUnitsPerWarp], int head) {
    using Rows = std::conditional_t<kIsKeys, typename Head::KeyTile, typename Head::ValueTile>;
    auto& ring = kIsKeys ? storage_.k_ring : storage_.v_ring;
    const uint32_t stage = ring.stage(block_turn_);
    char* tile = kIsKeys ? storage_.k[stage] : storage_.v[stage];
    ring.wait_drained(block_turn_);
#pragma unroll
    for (int turn = 0; turn < kUnitsPerWarp; ++turn) {
      if (Storage::kKeys % (kProducerWarps * kUnitKeys) != 0 && first_row(turn) >= Storage::kKeys) break;
      const KeyPlace place = places[turn];
      if (maps_.box_rows > 0 && __all_sync(kAllLanes, place.slot >= 0)) {
        const int row = lane_id_afresh();
        if (row < kUnitKeys && (row & (maps_.box_rows - 1)) == 0) {
          const int column = head * static_cast<int32_t>((kIsKeys ? params_.k : params_.v).head_stride);
          hopper::copy_box(tile + (first_row(turn) + row) * Rows::kRowBytes, kIsKeys ? maps_.k : maps_.v,
                           {column, place.slot, 0, 0, place.page}, maps_.box_rows * Rows::kRowBytes,
                           ring.filled[stage]);
        }
        __syncwarp();
        continue;
      }
      Rows::template gather<kUnitKeys, kGatherUnroll>(
          shared_address(tile), first_row(turn),
          kIsKeys ? key_row<T>(params_, place, head) : value_row<T>(params_, place, head));
      hopper::hold_for_copies(ring.filled[stage]);
      // The consumers fence where they can tell that rows were gathered, but they cannot see a bad page.
      if (__any_sync(kAllLanes, place.slot == kBadPage)) {
        commit_copies();
        wait_for_copies<0>();
        hopper::fence_for_wgmma();
      }
    }
    ring.mark_filled(block_turn_);
  }

  const RunParams& params_;
  const TensorMaps& maps_;
  Storage& storage_;
  int warp_;
  uint32_t block_turn_ = 0;
};

}  // namespace kernrt::attention
