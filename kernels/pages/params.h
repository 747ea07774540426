// Index arithmetic on page tables. Both devices and the checks of values run these same functions.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/index_array.h"

namespace kernrt::pages {

// What padding and bad values give.
inline constexpr int64_t kNone = -1;

// A strided int32 or int64 array to write.
struct IndexOutput {
  void* data;
  int64_t stride;
  bool wide;

  KERNRT_HD int64_t largest() const { return wide ? INT64_MAX : INT32_MAX; }

  // Whether `pages * page_size + rest` fits, for `rest` below 2^31 and nothing negative.
  KERNRT_HD bool can_hold(int64_t pages, int32_t page_size, int64_t rest) const {
    return pages <= (largest() - rest) / page_size;
  }

  KERNRT_HD void store(int64_t index, int64_t value) const {
    if (wide) {
      static_cast<int64_t*>(data)[index * stride] = value;
    } else {
      static_cast<int32_t*>(data)[index * stride] = static_cast<int32_t>(value);
    }
  }
};

// As much as was found of where a token lies. It is written only if `status` is kFound.
struct Location {
  enum class Status {
    kFound,
    kPadding,
    kNegativeLength,
    kBadEntries,
    kBeyondTable,
    kLargePosition,
    kNegativePage,
    kLargeSlot
  };

  Status status;
  int32_t request;
  int64_t position, page, slot;
};

// Finds the request, position and slot of each new token.
struct LocateParams {
  int32_t tokens, batch, page_size;
  IndexArray kv_lens, qo_indptr, page_indptr, page_table;  // the indptrs may be empty
  int64_t row_stride, entries;                             // of page_table; `entries` is its last axis
  IndexOutput requests, positions, slots;

  // For `index` from 0 to batch.
  KERNRT_HD bool is_sound_qo_indptr(int64_t index) const {
    const int64_t end = qo_indptr[index];
    return index == 0 ? end == 0 : end >= qo_indptr[index - 1] && end <= tokens;
  }

  // All of qo_indptr must be sound.
  KERNRT_HD Location locate(int32_t token) const {
    using enum Location::Status;
    if (token >= (qo_indptr ? qo_indptr[batch] : batch)) return {kPadding};
    const int32_t request = qo_indptr ? request_of(token) : token;
    const int64_t kv_len = kv_lens[request];
    if (kv_len < 0) return {kNegativeLength, request};
    const int64_t position = kv_len - (qo_indptr ? qo_indptr[request + 1] - token : 1);
    if (position < 0) return {kPadding};

    const int64_t begin = page_indptr ? page_indptr[request] : 0;
    const int64_t end = page_indptr ? page_indptr[request + 1] : entries;
    if (begin < 0 || end < begin || end > entries) return {kBadEntries, request};
    if ((kv_len - 1) / page_size >= end - begin) return {kBeyondTable, request};
    if (position > positions.largest()) return {kLargePosition, request, position};

    const int64_t entry = begin + position / page_size, offset = position % page_size;
    const int64_t page = page_table.at_offset(request * row_stride + entry * page_table.stride);
    if (page < 0) return {kNegativePage, request, position, page};
    if (!slots.can_hold(page, page_size, offset)) return {kLargeSlot, request, position, page};
    return {kFound, request, position, page, page * page_size + offset};
  }

  KERNRT_HD void store(int32_t token, const Location& location) const {
    const bool found = location.status == Location::Status::kFound;
    requests.store(token, found ? location.request : kNone);
    positions.store(token, found ? location.position : kNone);
    slots.store(token, found ? location.slot : kNone);
  }

 private:
  // The last request that begins at or before the token, which passes over those with no tokens.
  KERNRT_HD int32_t request_of(int32_t token) const {
    int32_t low = 0, high = batch;
    while (high - low > 1) {
      const int32_t middle = low + (high - low) / 2;
      (qo_indptr[middle] <= token ? low : high) = middle;
    }
    return low;
  }
};

struct Length {
  enum class Status { kFound, kBadEntries, kBadLastPage, kLarge };

  Status status;
  int64_t value = kNone;
};

// Finds each request's length from its number of pages and the tokens on the last.
struct LengthParams {
  int32_t batch, page_size;
  IndexArray page_indptr, last_page_len;
  IndexOutput kv_lens;

  KERNRT_HD Length length_of(int32_t request) const {
    using enum Length::Status;
    const int64_t begin = page_indptr[request], end = page_indptr[request + 1], last = last_page_len[request];
    if (begin < 0 || end < begin) return {kBadEntries};
    if (end == begin) return {kFound, 0};
    if (last < 1 || last > page_size) return {kBadLastPage};
    const int64_t full_pages = end - begin - 1;
    if (!kv_lens.can_hold(full_pages, page_size, last)) return {kLarge};
    return {kFound, full_pages * page_size + last};
  }
};

void run_cpu(const LocateParams& params);
void run_cuda(const LocateParams& params, const Stream& stream);
void run_cpu(const LengthParams& params);
void run_cuda(const LengthParams& params, const Stream& stream);

}  // namespace kernrt::pages
