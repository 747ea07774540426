// The planner: from lengths to a schedule. The CPU and the GPU run this same code.
//
// `Team` supplies the parallelism: for_each(count, body), and scan(count, load, store), which hands `store`
// the sum of what `load` gave for all lower indices, returns the total, and makes the stores visible.
#pragma once

#include "kernels/attention/params.h"

namespace kernrt::attention {

// What starting and finishing an item costs, in steps of the short list.
inline constexpr int32_t kItemCost = 1;
// A long tile's partial result costs as much traffic as 2 steps, so pieces stay well above that.
inline constexpr int64_t kMinLongPiece = 8;

// Sums over requests.
struct Totals {
  int64_t keys, short_cost, long_cost;
  int32_t short_requests, refused;

  KERNRT_HD Totals operator+(const Totals& other) const {
    return {keys + other.keys, short_cost + other.short_cost, long_cost + other.long_cost,
            short_requests + other.short_requests, refused + other.refused};
  }
};

struct LongTotals {
  int64_t items, slots;

  KERNRT_HD LongTotals operator+(const LongTotals& other) const {
    return {items + other.items, slots + other.slots};
  }
};

// The first index in [0, count) at which a monotone predicate holds, or count.
template <class Predicate>
KERNRT_HD int32_t first_where(int32_t count, Predicate holds) {
  int32_t low = 0;
  while (low < count) {
    const int32_t middle = (low + count) / 2;
    if (holds(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// The GPU divides 32-bit numbers several times as fast.
KERNRT_HD int64_t divide(int64_t dividend, int64_t divisor) {
  if ((dividend | divisor) >> 32) return dividend / divisor;
  return static_cast<uint32_t>(dividend) / static_cast<uint32_t>(divisor);
}

// Cuts the short requests, laid end to end, at every multiple of `share`. A cut within `slack` of a request's
// edge moves to that edge, since a sliver would cost more in merging than it gains in balance.
class ShortList {
 public:
  KERNRT_HD ShortList(const PlanParams& params, const Totals& totals)
      : params_(params),
        count_(totals.short_requests),
        share_(greater<int64_t>(
            params.config.min_share,
            divide(totals.short_cost + params.config.short_workers - 1, params.config.short_workers))),
        slack_(share_ / 32) {}

  // A request's first piece, for the worker that comes to it from an earlier request.
  KERNRT_HD void write_request(int32_t position) const {
    const ShortEntry entry = params_.schedule.short_entries[position];
    params_.schedule.short_items[params_.config.short_workers + position] =
        piece(position, entry, worker_at(first_point(entry)));
  }

  KERNRT_HD void write_worker(int32_t worker) const {
    const ShortEntry* entries = params_.schedule.short_entries;
    const int32_t position =
        first_where(count_, [&](int32_t at) { return last_point(entries[at]) >= worker * share_; });
    WorkItem item{.request_index = kNone, .next = kNone};
    MergeJob merge{};
    if (position < count_) {
      const ShortEntry entry = entries[position];
      const int32_t first = worker_at(first_point(entry)), last = worker_at(last_point(entry));
      if (first <= worker) item = piece(position, entry, worker);
      if (first < worker) {
        merge = {.q_begin = item.request.q_begin,
                 .rows = item.request.q_len * params_.shape.group(),
                 .first_slot = 2 * first,
                 .slots = last - first + 1,
                 .share = worker - first - 1,
                 .shares = last - first};
      }
    }
    params_.schedule.short_items[worker] = item;
    params_.schedule.short_merges[worker] = merge;
  }

 private:
  // The workers at these two points, and those between, share the request.
  KERNRT_HD int64_t first_point(const ShortEntry& entry) const {
    return entry.start + kItemCost + lesser<int64_t>(slack_, entry.steps - 1);
  }
  KERNRT_HD int64_t last_point(const ShortEntry& entry) const {
    return greater(first_point(entry), entry.start + kItemCost + entry.steps - 1 - slack_);
  }
  KERNRT_HD int32_t worker_at(int64_t point) const { return static_cast<int32_t>(divide(point, share_)); }

  KERNRT_HD WorkItem piece(int32_t position, const ShortEntry& entry, int32_t worker) const {
    const Schedule& schedule = params_.schedule;
    const Request request = schedule.requests[entry.request_index];
    const int32_t first = worker_at(first_point(entry)), last = worker_at(last_point(entry));
    auto key_at_cut = [&](int32_t cut) {
      return static_cast<int32_t>(cut * share_ - entry.start - kItemCost) * params_.config.short_step;
    };
    const bool goes_on = worker == last && position + 1 < count_ &&
                         first_point(schedule.short_entries[position + 1]) < (worker + 1) * share_;
    return {
        .request = request,
        .request_index = entry.request_index,
        .key_begin = worker == first ? 0 : key_at_cut(worker),
        .key_end = worker == last ? request.kv_len : key_at_cut(worker + 1),
        // Slots first + first to first + last: the next request that is cut starts at worker `last` or later.
        .slot = first == last ? kNone : first + worker,
        .next = goes_on ? params_.config.short_workers + position + 1 : kNone,
    };
  }

  const PlanParams& params_;
  int32_t count_;
  int64_t share_, slack_;
};

// A worker's item where each request has a cluster. Its workers are all idle or all busy, if only with no
// keys.
KERNRT_HD WorkItem cluster_item(const PlanParams& params, int32_t worker) {
  const int32_t cluster = params.config.cluster, index = worker / cluster, part = worker % cluster;
  const Request request = index < params.batch ? params.schedule.requests[index] : Request{};
  const int32_t share =
      ceil_div(ceil_div(request.kv_len, params.config.short_step), cluster) * params.config.short_step;
  return {.request = request,
          .request_index = request.q_len == 0 || request.kv_len == kNone ? kNone : index,
          .key_begin = lesser(part * share, request.kv_len),
          .key_end = lesser((part + 1) * share, request.kv_len),
          .slot = kNone,
          .next = kNone};
}

// Splits every tile of a request into equal pieces of at least the mean load of a worker.
class LongList {
 public:
  KERNRT_HD LongList(const PlanParams& params, const Totals& totals)
      : params_(params),
        piece_(greater(kMinLongPiece, divide(totals.long_cost + params.config.long_workers - 1,
                                             params.config.long_workers))) {}

  KERNRT_HD static int32_t tiles(const PlanParams& params, const Request& request) {
    const int32_t rows = request.q_len * params.shape.group();
    return request.kv_len == kNone || rows <= params.config.short_rows ? 0 : ceil_div(rows, kLongRows);
  }

  // Capped, so that no sum over a malformed batch overflows.
  KERNRT_HD static int64_t cost(const PlanParams& params, const Request& request) {
    return lesser(int64_t{tiles(params, request)} * ceil_div(request.kv_len, kLongStep), int64_t{1} << 42);
  }

  KERNRT_HD LongTotals totals_of(const Request& request) const {
    const int32_t pieces = pieces_of(request);
    const int64_t items = int64_t{tiles(params_, request)} * pieces;
    return {items, pieces > 1 ? items : 0};
  }

  KERNRT_HD void write_item(int32_t index) const {
    const Schedule& schedule = params_.schedule;
    const int32_t request_index =
        first_where(params_.batch, [&](int32_t at) { return schedule.long_entries[at].first_item > index; }) -
        1;
    const LongEntry entry = schedule.long_entries[request_index];
    const Request request = schedule.requests[request_index];
    const int32_t group = params_.shape.group(), pieces = pieces_of(request);
    const int32_t within = index - entry.first_item, part = within % pieces;

    WorkItem item{.request = request, .request_index = request_index, .slot = kNone, .next = kNone};
    item.row_begin = (tiles(params_, request) - 1 - within / pieces) * kLongRows;
    const int32_t rows = tile_rows(item, group, kLongRows);
    const int32_t keys = visible_keys(request, (item.row_begin + rows - 1) / group, params_.shape.causal);
    const int64_t steps = ceil_div(keys, kLongStep);
    item.key_begin = static_cast<int32_t>(divide(steps * part, pieces)) * kLongStep;
    item.key_end = lesser(keys, static_cast<int32_t>(divide(steps * (part + 1), pieces)) * kLongStep);
    if (pieces > 1) {
      item.slot = entry.first_slot + within;
      schedule.long_merges[item.slot] = {request.q_begin, item.row_begin, rows,  item.slot - part,
                                         pieces,          part,           pieces};
    }
    schedule.long_items[index] = item;
  }

 private:
  // Rounding down keeps the slots of all requests within long_workers.
  KERNRT_HD int32_t pieces_of(const Request& request) const {
    const int32_t count = tiles(params_, request);
    if (count == 0) return 1;
    return static_cast<int32_t>(greater<int64_t>(1, divide(divide(cost(params_, request), piece_), count)));
  }

  const PlanParams& params_;
  int64_t piece_;
};

struct ReadRequest {
  Request request;
  Totals totals;
};

// Whatever the arrays hold, the request's rows lie within max_tokens.
KERNRT_HD ReadRequest read_request(const PlanParams& params, int32_t index) {
  const Shape& shape = params.shape;
  int64_t begin = index, end = index + 1, kv_len = shape.max_kv_len;
  if (params.kv_lens) {
    kv_len = params.kv_lens[index];
  } else {
    end = shape.max_tokens;
  }
  if (params.qo_indptr) {
    begin = params.qo_indptr[index];
    end = params.qo_indptr[index + 1];
  }
  const auto q_begin = static_cast<int32_t>(clamped<int64_t>(begin, 0, shape.max_tokens));
  const auto q_end = static_cast<int32_t>(clamped<int64_t>(end, q_begin, shape.max_tokens));
  const bool refused = q_begin != begin || q_end != end || q_end - q_begin > shape.max_qo_len || kv_len < 0 ||
                       kv_len > shape.max_kv_len;
  const Request request{q_begin, q_end - q_begin, refused ? kNone : static_cast<int32_t>(kv_len)};
  const bool is_short = !refused && request.q_len > 0 && LongList::tiles(params, request) == 0;
  const int32_t short_cost = kItemCost + greater(1, ceil_div(request.kv_len, params.config.short_step));
  return {request,
          {clamped<int64_t>(kv_len, 0, INT32_MAX), is_short ? short_cost : 0, LongList::cost(params, request),
           is_short, refused}};
}

template <class Team>
KERNRT_HD void plan(const PlanParams& params, Team& team) {
  const Schedule& schedule = params.schedule;
  ReadRequest read;
  const Totals totals = team.scan(
      params.batch, [&](int32_t index) { return (read = read_request(params, index)).totals; },
      [&](int32_t index, const Totals& before) {
        read.request.packed_begin = static_cast<int32_t>(lesser<int64_t>(before.keys, INT32_MAX));
        schedule.requests[index] = read.request;
        if (read.totals.short_requests == 0) return;
        const auto steps = static_cast<int32_t>(read.totals.short_cost) - kItemCost;
        schedule.short_entries[before.short_requests] = {before.short_cost, index, steps};
      });

  const int32_t workers = params.config.short_workers;
  if (params.config.cluster > 0) {
    team.for_each(workers,
                  [&](int32_t worker) { schedule.short_items[worker] = cluster_item(params, worker); });
  } else {
    const ShortList short_list(params, totals);
    team.for_each(workers + totals.short_requests, [&](int32_t index) {
      index < workers ? short_list.write_worker(index) : short_list.write_request(index - workers);
    });
  }

  Header header{.fingerprint = schedule.fingerprint, .batch = params.batch, .refused = totals.refused};
  if (may_have_long(params.shape, params.config)) {
    const LongList long_list(params, totals);
    const LongTotals longs = team.scan(
        params.batch, [&](int32_t index) { return long_list.totals_of(schedule.requests[index]); },
        [&](int32_t index, const LongTotals& before) {
          schedule.long_entries[index] = {static_cast<int32_t>(lesser<int64_t>(before.items, INT32_MAX)),
                                          static_cast<int32_t>(before.slots)};
        });
    // Only a malformed indptr, whose requests overlap, overflows the list. Its long rows stay unwritten.
    if (longs.items <= schedule.long_capacity) {
      header.long_items = static_cast<int32_t>(longs.items);
      header.long_merges = static_cast<int32_t>(longs.slots);
    }
    team.for_each(header.long_items, [&](int32_t index) { long_list.write_item(index); });
  }

  team.for_each(1, [&](int32_t) {
    if (params.batch > 0) {
      const Request last = schedule.requests[params.batch - 1];
      header.tokens = last.q_begin + last.q_len;
    }
    *schedule.header = header;
  });
}

// A team of one thread.
struct SerialTeam {
  template <class Body>
  void for_each(int32_t count, Body body) {
    for (int32_t index = 0; index < count; ++index) body(index);
  }

  template <class Load, class Store>
  auto scan(int32_t count, Load load, Store store) {
    decltype(load(0)) sum{};
    for (int32_t index = 0; index < count; ++index) {
      const auto value = load(index);
      store(index, sum);
      sum = sum + value;
    }
    return sum;
  }
};

}  // namespace kernrt::attention
