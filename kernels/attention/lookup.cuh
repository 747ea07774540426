// From an item to the addresses of its rows of Q, K and V.
#pragma once

#include "kernels/attention/params.h"

namespace kernrt::attention {

// Whether a worker has anything to do. Both loads start at once.
__device__ __forceinline__ bool has_first_item(const Schedule& schedule, const WorkItem& first) {
  return (schedule.header->fingerprint == schedule.fingerprint) & !first.is_idle();
}

// In place of a slot. kNone stands for a key beyond the end.
inline constexpr int32_t kBadPage = -2;

// One key's row, looked up a step before it is needed. The page id stays the two words that were loaded,
// since even widening it would wait for the load.
struct KeyLookup {
  uint32_t page_low, page_high;
  int32_t slot;

  __device__ KeyPlace checked(const PageTable& table) const {
    const bool is_page = page_high == 0 && page_low < static_cast<uint32_t>(table.pages);
    return {static_cast<int32_t>(page_low), slot == kNone || is_page ? slot : kBadPage};
  }
};

// An item whose keys the page table does not cover. It is left with none, and its rows come out NaN.
__device__ __forceinline__ bool is_broken(const WorkItem& item) { return item.request.packed_begin == kNone; }

template <bool kMayBeSparse>
__device__ __forceinline__ int32_t first_block_of(const RunParams& params, const WorkItem& item) {
  return kMayBeSparse && params.shape.sparse ? params.views[item.request.q_begin].first_block : 0;
}

// For any key. One beyond the request has no meaningful position.
__device__ __forceinline__ int32_t position_in(const RunParams& params, const WorkItem& item, int32_t key) {
  return params.shape.sparse && key < item.request.kv_len
             ? params.position_of(key, first_block_of<true>(params, item))
             : key;
}

// Looks up the keys of one item.
template <bool kMayBeSparse, Via kVia = Via::kL1>
class KeyFinder {
 public:
  KeyFinder() = default;

  __device__ KeyFinder(const RunParams& params, WorkItem& item)
      : entries_(nullptr), first_slot_(0), first_block_(first_block_of<kMayBeSparse>(params, item)) {
    const PageTable& table = params.table;
    Request& request = item.request;
    const bool sparse = kMayBeSparse && params.shape.sparse;
    const int64_t origin =
        table.origin_of<kVia>(request, sparse ? params.views[request.q_begin].kv_len : request.kv_len);
    if (origin == PageTable::kTooShort) {
      item.key_begin = item.key_end = request.first_key = request.kv_len = 0;
      request.packed_begin = kNone;
    } else if (table.form == PageTable::Form::kPacked) {
      first_slot_ = static_cast<int32_t>(origin);
    } else {
      entries_ = static_cast<const uint32_t*>(table.ids.data) + (origin << table.ids.wide);
    }
  }

  __device__ int32_t position_of(const RunParams& params, int32_t key, bool wanted) const {
    return kMayBeSparse && wanted ? params.position_of(key, first_block_) : key;
  }

  __device__ KeyLookup look_up(const RunParams& params, int32_t key, bool wanted) const {
    const PageTable& table = params.table;
    const int32_t position = position_of(params, key, wanted);
    const uint32_t entry = table.page_size.quotient(position);
    const int32_t slot = first_slot_ + position - entry * table.page_size.value();
    KeyLookup lookup{0, 0, wanted ? slot : kNone};
    const uint32_t* words = entries_ + entry * (table.ids.stride << table.ids.wide);
    const bool loads = wanted && entries_ != nullptr;
    if (loads) lookup.page_low = read<kVia>(words);
    if (loads && table.ids.wide) lookup.page_high = read<kVia>(words + 1);
    return lookup;
  }

 private:
  const uint32_t* entries_;
  int32_t first_slot_, first_block_;
};

// A key on a bad page reads as this, which makes NaN of just the rows that see it. NaN in every format.
struct alignas(16) NanRow {
  uint16_t bits[kMaxHeadDim];

  constexpr NanRow() {
    for (uint16_t& element : bits) element = 0x7fff;
  }
};
static __device__ const NanRow kNanRow;

// The next three give null for a row to fill with zeros.
__device__ __forceinline__ const void* key_row(const RunParams& params, KeyPlace place, int head) {
  const void *row = params.k.at(place, head), *absent = place.slot == kBadPage ? &kNanRow : nullptr;
  return place.slot >= 0 ? row : absent;
}

// A weight of 0 does not cancel NaN in memory that is not the request's.
__device__ __forceinline__ const void* value_row(const RunParams& params, KeyPlace place, int head) {
  const void* row = params.v.at(place, head);
  return place.slot >= 0 ? row : nullptr;
}

template <class T>
__device__ const T* query_row(const RunParams& params, const WorkItem& item, int row) {
  const auto place = params.query_of(item.request.q_begin, item.head, item.row_begin + row);
  return params.holds(item.request, place) ? params.q.at<T>(place.token, place.head) : nullptr;
}

}  // namespace kernrt::attention
