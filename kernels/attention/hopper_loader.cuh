// The Hopper kernel's shared memory, and the producer warpgroup that fills it.
//
// Two warps load K and Q, and two load V, so that neither waits for a stage of the other. A block of keys is
// looked up in groups of 32, dealt between the pair, and loaded in units of 16. A unit that lies wholly
// within the request, on pages that hold whole boxes, goes by TMA. Any other is gathered row by row with
// cp.async, which also zeroes the rows beyond the request: TMA would bring in whatever they hold.
#pragma once

#include "kernels/attention/tiles.cuh"
#include "kernels/common/hopper.cuh"

namespace kernrt::attention {

inline constexpr int kUnitKeys = 16;
inline constexpr int kLoaderWarps = 2, kProducerWarps = 2 * kLoaderWarps, kConsumerWarps = kLongRows / 16;

struct TensorMaps {
  // Axes: (head and column, slot, 128-byte line, group of 8 slots, page), so that a box lands as Tile has it.
  CUtensorMap k, v;
  int32_t box_rows;  // 8 or 16; 0 if there are no maps
};

template <class Head_, int kKeys_, int kStages_, bool kQueriesInRegisters_, int kFlags_ = 0>
struct HopperStorage {
  using Head = Head_;
  static constexpr int kKeys = kKeys_, kStages = kStages_, kFlags = kFlags_;
  static constexpr bool kQueriesInRegisters = kQueriesInRegisters_;
  static constexpr int kQBytes = kLongRows * Head::KeyTile::kRowBytes;
  static constexpr int kKBytes = kKeys * Head::KeyTile::kRowBytes,
                       kVBytes = kKeys * Head::ValueTile::kRowBytes;
  // With two, the next item's Q arrives during this one.
  static constexpr int kQStages =
      !kQueriesInRegisters && 2 * kQBytes + kStages * (kKBytes + kVBytes) <= 224 * 1024 ? 2 : 1;
  // From the item that the consumers write out, over those whose Q is held, to the one that the loader opens.
  static constexpr int kItemSlots = 8;

  using QTurn = hopper::Turn<kQStages>;
  using BlockTurn = hopper::Turn<kStages>;

  alignas(1024) char q[kQStages][kQBytes];
  alignas(1024) char k[kStages][kKBytes];
  alignas(1024) char v[kStages][kVBytes];
  hopper::Ring<kQStages> q_ring;
  hopper::Ring<kStages> k_ring, v_ring;
  WorkItem items[kItemSlots][kLoaderWarps];  // each arrives with its Q
};

template <class Storage, bool kIsKeys>
class HopperLoader {
 public:
  using Head = Storage::Head;
  using T = Head::Element;

  __device__ HopperLoader(const RunParams& params, const TensorMaps& maps, Storage& storage, int warp)
      : params_(params), maps_(maps), storage_(storage), warp_(warp) {}

  __device__ void run(int index) {
    for (uint32_t item_turn = 0; index != kNone; ++item_turn) {
      WorkItem item = params_.schedule.long_items[index];
      const KeyFinder finder(params_.table, item, Storage::kKeys);
      const int head = uniform(item.head), kv_len = uniform(item.request.kv_len),
                key_begin = uniform(item.key_begin), key_end = uniform(item.key_end);
      index = uniform(item.next);
      KeyLookup lookups[kGroups];
      auto look_up = [&](int key) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          // Up to the request's end and not the item's, so that the blocks on a causal diagonal go by TMA.
          lookups[group] = finder.look_up(params_.table, key + first_row(group) + lane_id_afresh(), kv_len);
        }
      };
      look_up(key_begin);
      if constexpr (kIsKeys) open(item, item_turn);

      int key = key_begin;
      do {
        KeyPlace places[kGroups];
#pragma unroll
        for (int group = 0; group < kGroups; ++group) places[group] = lookups[group].checked(params_.table);
        // Before the copies, since loads return in order.
        if (key + Storage::kKeys < key_end) look_up(key + Storage::kKeys);
        load_block(places, head);
        if (kIsKeys && key == key_begin) load_queries(item_turn);
        key += Storage::kKeys;
      } while (key < key_end);
    }
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  using Rows = std::conditional_t<kIsKeys, typename Head::KeyTile, typename Head::ValueTile>;
  static constexpr int kGroups = ceil_div(Storage::kKeys, kLoaderWarps* kWarpSize);  // for each warp

  __device__ int first_row(int group) const { return (group * kLoaderWarps + warp_) * kWarpSize; }

  // Both warps write the same, so that each can read it back with no barrier between them.
  __device__ void open(const WorkItem& item, uint32_t turn) {
    if (lane_id_afresh() == 0) storage_.items[turn % Storage::kItemSlots][warp_] = item;
    __syncwarp();
    if constexpr (Storage::kQStages == 1 && !Storage::kQueriesInRegisters) {
#pragma unroll 1
      for (int row = first_row(0) + lane_id_afresh(); row < kLongRows; row += kLoaderWarps * kWarpSize) {
        if (const T* source = query_row<T>(params_, item, row)) prefetch_row<Head::kDim>(source);
      }
    }
  }

  __device__ void load_queries(uint32_t item_turn) {
    auto& ring = storage_.q_ring;
    const auto turn = Storage::QTurn::after(item_turn);
    ring.wait_drained(turn);
    const WorkItem& item = storage_.items[item_turn % Storage::kItemSlots][warp_];
#pragma unroll 1
    for (int row = first_row(0); row < kLongRows; row += kLoaderWarps * kWarpSize) {
      Rows::template gather<kWarpSize, 4>(shared_address(storage_.q[turn.stage()]), row,
                                          query_row<T>(params_, item, row + lane_id_afresh()));
    }
    hopper::hold_for_copies(ring.filled[turn.stage()]);
    ring.mark_filled(turn);
  }

  __device__ void load_block(const KeyPlace (&places)[kGroups], int head) {
    auto& ring = kIsKeys ? storage_.k_ring : storage_.v_ring;
    const uint32_t stage = block_turn_.stage();
    char* tile = kIsKeys ? storage_.k[stage] : storage_.v[stage];
    const int column = head * static_cast<int32_t>((kIsKeys ? params_.k : params_.v).head_stride);
    ring.wait_drained(block_turn_);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const KeyPlace place = places[group];
      const int lane = lane_id_afresh(), row = first_row(group) + lane;
      const bool in_block = Storage::kKeys % (kLoaderWarps * kWarpSize) == 0 || row < Storage::kKeys;
      const uint32_t unboxed = __ballot_sync(kAllLanes, in_block && (place.slot < 0 || maps_.box_rows == 0));
      if (in_block && (lane & (maps_.box_rows - 1)) == 0 && (unboxed >> (lane & kUnitKeys) & 0xffff) == 0) {
        hopper::copy_box(tile + row * Rows::kRowBytes, kIsKeys ? maps_.k : maps_.v,
                         {column, place.slot, 0, 0, place.page}, maps_.box_rows * Rows::kRowBytes,
                         ring.filled[stage]);
      }
      __syncwarp();
      if (unboxed == 0) continue;

      const void* source = kIsKeys ? key_row<T>(params_, place, head) : value_row<T>(params_, place, head);
#pragma unroll 1
      for (int unit = 0; unit < kWarpSize; unit += kUnitKeys) {
        if (unboxed >> unit & 0xffff)
          Rows::template gather_from<kUnitKeys>(shared_address(tile), first_row(group) + unit, source, unit);
      }
      hopper::hold_for_copies(ring.filled[stage]);
      // The consumers fence where they can tell that rows were gathered, but they cannot see a bad page.
      if (__any_sync(kAllLanes, place.slot == kBadPage)) {
        commit_copies();
        wait_for_copies<0>();
        hopper::fence_for_wgmma();
      }
    }
    ring.mark_filled(block_turn_);
    block_turn_ = block_turn_.next();
  }

  const RunParams& params_;
  const TensorMaps& maps_;
  Storage& storage_;
  int warp_;  // of the pair
  Storage::BlockTurn block_turn_;
};

}  // namespace kernrt::attention
