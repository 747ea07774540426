// From an item to the addresses of its rows of Q, K and V.
#pragma once

#include "kernels/attention/params.h"

namespace kernrt::attention {

// Whether a worker has anything to do. Both loads start at once.
__device__ __forceinline__ bool has_first_item(const Schedule& schedule, const WorkItem& first) {
  return (schedule.header->fingerprint == schedule.fingerprint) & (first.request_index != kNone);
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

// Looks up the keys of one item.
template <Via kVia = Via::kL1>
class KeyFinder {
 public:
  KeyFinder() = default;

  // If the table is too short, every key counts as on a bad page, and the item is cut down to one step: that
  // makes its rows NaN, and its length may be absurd.
  __device__ KeyFinder(const PageTable& table, WorkItem& item, int step) : entries_(nullptr), first_slot_(0) {
    const int64_t origin = table.origin_of<kVia>(item.request_index, item.request);
    if (origin == PageTable::kTooShort) {
      item.key_end = lesser(item.key_end, item.key_begin + step);
      first_slot_ = INT32_MIN;
    } else if (table.form == PageTable::Form::kPacked) {
      first_slot_ = static_cast<int32_t>(origin);
    } else {
      entries_ = static_cast<const uint32_t*>(table.ids.data) + (origin << table.ids.wide);
    }
  }

  __device__ KeyLookup look_up(const PageTable& table, int32_t key, bool wanted) const {
    const uint32_t entry = table.page_size.quotient(key);
    const int32_t slot = first_slot_ + key - entry * table.page_size.value();
    KeyLookup lookup{0, first_slot_ < 0, wanted ? slot : kNone};
    const uint32_t* words = entries_ + entry * (table.ids.stride << table.ids.wide);
    const bool loads = wanted && entries_ != nullptr;
    if (loads) lookup.page_low = read<kVia>(words);
    if (loads && table.ids.wide) lookup.page_high = read<kVia>(words + 1);
    return lookup;
  }

 private:
  const uint32_t* entries_;
  int32_t first_slot_;
};

// A key on a bad page reads as this, which makes NaN of just the rows that see it. NaN in fp16 and in bf16.
struct alignas(16) NanRow {
  uint16_t bits[256];

  constexpr NanRow() {
    for (uint16_t& element : bits) element = 0x7fff;
  }
};
static __device__ const NanRow kNanRow;

// The next three give null for a row to fill with zeros.
template <class T>
__device__ const void* key_row(const RunParams& params, KeyPlace place, int head) {
  const void *row = params.k.at<T>(place, head), *absent = place.slot == kBadPage ? &kNanRow : nullptr;
  return place.slot >= 0 ? row : absent;
}

// A weight of 0 does not cancel NaN in memory that is not the request's.
template <class T>
__device__ const void* value_row(const RunParams& params, KeyPlace place, int head) {
  const void* row = params.v.at<T>(place, head);
  return place.slot >= 0 ? row : nullptr;
}

template <class T>
__device__ const T* query_row(const RunParams& params, const WorkItem& item, int row) {
  const auto place = params.query_of(item.request.q_begin, item.head, item.row_begin + row);
  return params.holds(item.request, place) ? params.q.at<T>(place.token, place.head) : nullptr;
}

}  // namespace kernrt::attention
