// What a plan's workspace holds. The format is private: a plan is never stored.
//
// A schedule has two lists of work items. In each, item w is worker w's first, and `next` leads to its
// others.
//   short  one tile for each request of few rows. A worker is a CTA for every KV head, all on the same items.
//   long   tiles of kLongRows, each for one KV head. A worker is one CTA.
// An item that covers only some of its tile's keys writes a partial result, and merge jobs combine those.
#pragma once

#include "kernels/attention/choose.h"

namespace kernrt::attention {

inline constexpr int32_t kNone = -1;

struct alignas(16) Header {
  // Tells a schedule made for this shape and configuration from stale or unwritten memory.
  uint64_t fingerprint;
  int32_t batch, tokens;
  int32_t long_merges;
  int32_t refused;  // requests that break a bound
};

struct alignas(16) Request {
  int32_t q_begin, q_len;
  int32_t kv_len;        // kNone if the request breaks a bound: it gets no items, and its rows come out NaN
  int32_t packed_begin;  // of its keys, where K and V are packed

  bool operator==(const Request&) const = default;
};

struct alignas(16) WorkItem {
  Request request;
  int32_t request_index;    // kNone for a worker with no work
  int32_t head, row_begin;  // both 0 on the short list
  int32_t key_begin, key_end;
  int32_t slot;  // of the partial result, or kNone to write the output, alone or with its cluster
  int32_t next;

  bool operator==(const WorkItem&) const = default;
};

KERNRT_HD WorkItem idle_item() { return {.request_index = kNone, .slot = kNone, .next = kNone}; }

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
};

KERNRT_HD int32_t tile_rows(const WorkItem& item, int32_t group, int32_t most) {
  return lesser(most, item.request.q_len * group - item.row_begin);
}

// How many keys a query token sees. The causal mask is aligned to the request's last token and key.
KERNRT_HD int32_t visible_keys(const Request& request, int32_t token, bool causal) {
  return causal ? clamped(request.kv_len - request.q_len + token + 1, 0, request.kv_len) : request.kv_len;
}

// The workspace's size is linear in the bounds, so that traced Python can work it out.
struct WorkspaceSize {
  static constexpr int64_t kPerTile = sizeof(WorkItem) + sizeof(Span);
  int64_t fixed, per_request, per_token;

  explicit WorkspaceSize(const Shape& shape)
      : fixed(sizeof(Header) + 2 * kMaxCtas * (sizeof(WorkItem) + sizeof(MergeJob)) +
              (kMaxCtas + 1) * sizeof(Taker)),
        per_request(sizeof(Request) + sizeof(int32_t) + (1 + shape.kv_heads) * kPerTile),
        per_token(ceil_div(kPerTile * shape.qo_heads, kLongRows)) {}

  int64_t bytes(const Shape& shape) const {
    return fixed + per_request * shape.batch + per_token * shape.max_tokens;
  }
};

// Each long request has at most one partly filled tile.
inline int32_t max_long_tasks(const Shape& shape, const Config& config) {
  if (!launches_long(shape, config)) return 0;
  const int32_t rows = shape.max_tokens * shape.group();
  return (rows / kLongRows + lesser(shape.batch, rows / (config.short_rows + 1))) * shape.kv_heads;
}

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

  Schedule(void* workspace, const Shape& shape, const Config& config)
      : fingerprint(0xcbf29ce484222325), long_capacity(max_long_tasks(shape, config)) {
    for (int32_t field :
         {shape.qo_heads, shape.kv_heads, int32_t{shape.causal}, shape.batch, shape.max_tokens,
          shape.max_qo_len, config.short_rows, config.short_step, config.short_workers, config.cluster,
          config.long_step, config.long_workers, int32_t{config.splits_long}}) {
      fingerprint = (fingerprint ^ static_cast<uint32_t>(field)) * 0x100000001b3;
    }
    auto address = reinterpret_cast<uintptr_t>(workspace);
    auto carve = [&]<class T>(T*& part, int64_t count) {
      part = reinterpret_cast<T*>(address);
      address += count * sizeof(T);
    };
    carve(header, 1);
    carve(short_items, config.short_workers + shape.batch);
    carve(short_merges, config.short_workers);
    carve(long_items, config.long_workers + long_capacity);
    carve(long_merges, config.long_workers);
    carve(requests, shape.batch);
    carve(short_spans, shape.batch);
    carve(long_spans, long_capacity);
    carve(takers, config.long_workers + 1);
    carve(first_tasks, shape.batch);
  }
};

}  // namespace kernrt::attention
