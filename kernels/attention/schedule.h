// What a plan's workspace holds. The format is private: a plan is never stored.
//
// A schedule has two lists of work items. In each, item w is worker w's first, and `next` leads to its
// others.
//   short  one tile for each request of few rows. A worker is a CTA for every KV head, all on the same items.
//   long   tiles of kLongRows, each for one KV head. A worker is one CTA.
// An item that covers only some of its tile's keys writes a partial result, and merge jobs combine those.
#pragma once

#include "kernels/attention/config.h"
#include "kernels/common/device.h"

namespace kernrt::attention {

inline constexpr int32_t kNone = -1;

struct alignas(16) Header {
  // Tells a schedule made for this shape and configuration from stale or unwritten memory.
  uint64_t fingerprint;
  int32_t batch, tokens;
  int32_t long_merges;
  int32_t refused;  // requests that break a bound
};

// A request, or the part of one that a level of shared prefixes or a row of sparse blocks makes.
struct alignas(8) Request {
  int32_t q_begin, q_len;
  int32_t kv_len;        // kNone if the request breaks a bound: it gets no items, and its rows come out NaN
  int32_t packed_begin;  // of its keys, where K and V are packed
  int32_t first_key;     // none before it is read: those lie before the window, or belong to a shared prefix
  int32_t index;         // of its row of the page table

  bool operator==(const Request&) const = default;
};

struct alignas(16) WorkItem {
  Request request;
  int32_t head, row_begin;  // both 0 on the short list
  int32_t key_begin, key_end;
  int32_t slot;  // of the partial result, or kNone to write the output, alone or with its cluster
  int32_t next;

  KERNRT_HD bool is_idle() const { return request.index == kNone; }
  bool operator==(const WorkItem&) const = default;
};

KERNRT_HD WorkItem idle_item() { return {.request = {.index = kNone}, .slot = kNone, .next = kNone}; }

// One share of the work of merging `slots` consecutive partial results of a tile.
struct alignas(16) MergeJob {
  int32_t q_begin, head, row_begin, rows;
  int32_t first_slot, slots;  // no slots, no job
  int32_t share, shares;
};

// The planner's own notes: where a tile lies on the line of all steps, and where a worker's cut of it begins.
struct alignas(16) Span {
  int64_t start;  // the steps of all tiles before it
  int32_t request_index, steps;
};

struct alignas(16) Taker {
  int64_t start;
  int32_t worker;
  int32_t first_slot;  // of the states of the tile whose second taker this is, or kNone if that stays whole
};

KERNRT_HD int32_t tile_rows(const WorkItem& item, int32_t group, int32_t most) {
  return lesser(most, item.request.q_len * group - item.row_begin);
}

struct KeyRange {
  int32_t begin, end;
};

// What a query token sees.
struct TokenView {
  KeyRange keys;
  int32_t position, kv_len;  // in and of its whole request
  int32_t first_block;       // of its row of sparse blocks, whose keys are then numbered one after another
};

// The last token is aligned with the last key.
KERNRT_HD TokenView dense_view(const Shape& shape, const Request& request, int32_t token) {
  const int32_t position = request.kv_len - request.q_len + token;
  return {
      {greater(0, position - shape.window_left), shape.causal ? greater(0, position + 1) : request.kv_len},
      position,
      request.kv_len};
}

// Each long request has at most one partly filled tile.
inline int32_t max_long_tasks(const Shape& shape, const Config& config) {
  if (!launches_long(shape, config)) return 0;
  const int32_t rows = shape.max_tokens * shape.group();
  return (rows / kLongRows + lesser(shape.batch, rows / (config.short_rows + 1))) * shape.kv_heads;
}

inline uint64_t hashed(uint64_t hash, int32_t field) {
  return (hash ^ static_cast<uint32_t>(field)) * 0x100000001b3;
}

// Hands out consecutive arrays of some memory, which may be null while only its size is wanted.
struct Carver {
  uintptr_t address;

  explicit Carver(void* memory) : address(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  void operator()(T*& array, int64_t count) {
    array = reinterpret_cast<T*>(address);
    address += count * sizeof(T);
  }
};

// Pointers into a workspace.
struct Schedule {
  uint64_t fingerprint;
  int32_t long_capacity;
  Header* header;
  Request* requests;
  WorkItem* short_items;
  MergeJob* short_merges;  // one for each worker
  WorkItem* long_items;
  MergeJob* long_merges;  // one for each taker
  Span* short_spans;
  Span* long_spans;
  Taker* takers;
  int32_t* first_tasks;  // of each request

  Schedule() = default;

  // `seed` stands for whatever else decides how the workspace is read.
  Schedule(void* workspace, const Shape& shape, const Config& config, uint64_t seed = 0)
      : fingerprint(seed), long_capacity(max_long_tasks(shape, config)) {
    for (int32_t field : {shape.qo_heads, shape.kv_heads, int32_t{shape.causal}, shape.window_left,
                          shape.batch, shape.max_tokens, shape.max_qo_len, config.short_rows,
                          config.short_step, config.short_workers, config.cluster, config.long_step,
                          config.long_workers, int32_t{config.splits_long}, config.segment_keys}) {
      fingerprint = hashed(fingerprint, field);
    }
    Carver carve(workspace);
    carve(header, 1);
    carve(short_items, config.short_workers + shape.batch);
    carve(short_merges, config.short_workers);
    carve(long_items, config.long_workers + long_capacity);
    carve(long_merges, config.long_workers);

    carve(short_spans, shape.batch);
    carve(long_spans, long_capacity);
    carve(takers, config.long_workers + 1);
    carve(requests, shape.batch);
    carve(first_tasks, shape.batch);
  }
};

}  // namespace kernrt::attention
