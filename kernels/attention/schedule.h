// What a plan's workspace holds. The format is private: a plan is never stored.
//
// A schedule serves one KV head; every head follows it. It has two lists of work items:
//   short  one tile for each request of few rows. The keys of all of them are laid end to end and cut into
//          equal shares, one for each worker. Item w is worker w's first, and `next` leads to its others.
//          With config.cluster, each request is instead cut evenly among its own workers.
//   long   tiles of kLongRows, longest first within a request, each one taken by a CTA of its own.
// An item that covers only some of its tile's keys writes a partial result, and merge jobs combine those.
#pragma once

#include "kernels/attention/choose.h"

namespace kernrt::attention {

inline constexpr int32_t kNone = -1;

struct alignas(16) Header {
  // Tells a schedule made for this shape and configuration from stale or unwritten memory.
  uint64_t fingerprint;
  int32_t batch, tokens;
  int32_t long_items, long_merges;
  int32_t refused;  // requests that break a bound
};

struct alignas(16) Request {
  int32_t q_begin, q_len;
  int32_t kv_len;        // kNone if the request breaks a bound: it gets no items, and its rows come out NaN
  int32_t packed_begin;  // of its keys, where K and V are packed
};

struct alignas(16) WorkItem {
  Request request;
  int32_t request_index;  // kNone for a worker with no work
  int32_t row_begin;
  int32_t key_begin, key_end;
  int32_t slot;  // of the partial result, or kNone to write the output, alone or with its cluster
  int32_t next;
};

// One share of the work of merging `slots` consecutive partial results of a tile.
struct alignas(16) MergeJob {
  int32_t q_begin, row_begin, rows;
  int32_t first_slot, slots;  // no slots, no job
  int32_t share, shares;
};

// The planner's own notes: where a short request starts among the steps, and a long one among items and
// slots.
struct alignas(16) ShortEntry {
  int64_t start;
  int32_t request_index, steps;
};

struct alignas(8) LongEntry {
  int32_t first_item, first_slot;
};

KERNRT_HD int32_t tile_rows(const WorkItem& item, int32_t group, int32_t most) {
  return lesser(most, item.request.q_len * group - item.row_begin);
}

// How many keys a query token sees. The causal mask is aligned to the request's last token and key.
KERNRT_HD int32_t visible_keys(const Request& request, int32_t token, bool causal) {
  return causal ? clamped(request.kv_len - request.q_len + token + 1, 0, request.kv_len) : request.kv_len;
}

inline constexpr int32_t kMaxShortWorkers = kMaxCtas;

// The workspace's size is linear in the bounds, so that traced Python can work it out.
struct WorkspaceSize {
  int64_t fixed, per_request, per_token;

  explicit WorkspaceSize(int32_t group)
      : fixed(sizeof(Header) + (kMaxShortWorkers + kMaxCtas) * (sizeof(WorkItem) + sizeof(MergeJob))),
        per_request(sizeof(Request) + 2 * sizeof(WorkItem) + sizeof(ShortEntry) + sizeof(LongEntry)),
        per_token(ceil_div(int64_t{sizeof(WorkItem)} * group, kLongRows)) {}

  int64_t bytes(const Shape& shape) const {
    return fixed + per_request * shape.batch + per_token * shape.max_tokens;
  }
};

// Each long request has at most one partly filled tile, and splitting adds fewer items than there are
// workers.
inline int32_t max_long_items(const Shape& shape, const Config& config) {
  if (!may_have_long(shape, config)) return 0;
  const int32_t rows = shape.max_tokens * shape.group();
  const int32_t requests = lesser(shape.batch, rows / (config.short_rows + 1));
  const int64_t tiles = lesser<int64_t>(rows / kLongRows + requests,
                                        int64_t{requests} * ceil_div(shape.max_request_rows(), kLongRows));
  return static_cast<int32_t>(tiles) + config.long_workers - 1;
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
  MergeJob* long_merges;  // one for each slot
  ShortEntry* short_entries;
  LongEntry* long_entries;

  Schedule() = default;

  Schedule(void* workspace, const Shape& shape, const Config& config)
      : fingerprint(0xcbf29ce484222325), long_capacity(max_long_items(shape, config)) {
    for (int32_t field :
         {shape.group(), int32_t{shape.causal}, shape.batch, shape.max_tokens, shape.max_qo_len,
          config.short_rows, config.short_step, config.short_workers, config.long_workers, config.cluster}) {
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
    carve(long_items, long_capacity);
    carve(long_merges, config.long_workers);
    carve(requests, shape.batch);
    carve(short_entries, shape.batch);
    carve(long_entries, shape.batch);
  }
};

}  // namespace kernrt::attention
