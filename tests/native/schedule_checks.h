// What holds of every schedule, whether its requests were given or derived.
#pragma once

#include <map>
#include <span>
#include <tuple>

#include "tests/native/planner_harness.h"

namespace kernrt::attention::test {

// What a run's launches would read of one list.
struct List {
  bool is_short;
  int32_t tile, step;  // rows and keys
  int32_t heads;       // that have items of their own
  Partials partials;
  StateRows states{};
  int32_t segment_keys = 0;
  std::vector<WorkItem> items;
  std::vector<MergeJob> merges;
  std::vector<int64_t> loads;  // of the workers, in steps

  int64_t cost(int64_t keys) const { return kItemCost + greater<int64_t>(1, ceil_div(keys, step)); }
  int64_t greatest_load() const { return loads.empty() ? 0 : std::ranges::max(loads); }
  int64_t busy_workers() const { return std::ssize(loads) - std::ranges::count(loads, 0); }

  // How many a piece on these keys fills.
  int64_t slots_for(KeyRange keys, int64_t rows) const {
    return segment_keys > 0 ? rows * segments_in(keys, segment_keys) : 1;
  }

  // That the scratch has room for.
  int64_t slots() const {
    if (segment_keys > 0) return states.end;
    const int64_t bytes =
        reinterpret_cast<intptr_t>(partials.lse) - reinterpret_cast<intptr_t>(partials.values);
    return bytes / sizeof(float) / greater(1, partials.heads * partials.rows * partials.width);
  }

  void follow_chains(const WorkItem* array, int32_t workers, int32_t capacity) {
    std::vector<bool> visited(workers + capacity);
    loads.resize(workers);
    for (int32_t worker = 0; worker < workers; ++worker) {
      if (array[worker].is_idle()) continue;
      for (int32_t at = worker; at != kNone; at = array[at].next) {
        EXPECT(at >= 0 && at < std::ssize(visited) && !visited[at]);
        visited[at] = true;
        items.push_back(array[at]);
        loads[worker] += cost(int64_t{array[at].key_end} - array[at].key_begin);
      }
    }
  }

  void take_merges(const MergeJob* jobs, int32_t count) {
    std::copy_if(jobs, jobs + count, std::back_inserter(merges), [](auto& job) { return job.slots != 0; });
  }
};

inline std::pair<List, List> lists_of(const PlanParams& plan) {
  const Shape& shape = plan.shape;
  const Config& config = plan.config;
  const Schedule& schedule = plan.schedule;
  const Scratch scratch(nullptr, shape, config);
  EXPECT(scratch.short_partials.width >= shape.head_dim_v && scratch.long_partials.width >= shape.head_dim_v);
  EXPECT(scratch.short_partials.heads == shape.kv_heads && scratch.long_partials.heads == 1);
  EXPECT(schedule.header->long_merges >= 0 && schedule.header->long_merges <= config.long_workers);

  List shorts{true, config.short_rows, config.short_step, 1, scratch.short_partials};
  if (launches_short(shape, config))
    shorts.follow_chains(schedule.short_items, config.short_workers, shape.batch);
  if (merges_short(shape, config)) shorts.take_merges(schedule.short_merges, config.short_workers);
  List longs{false,
             kLongRows,
             config.long_step,
             shape.kv_heads,
             scratch.long_partials,
             scratch.states.rows,
             config.segment_keys};
  if (launches_long(shape, config))
    longs.follow_chains(schedule.long_items, config.long_workers, schedule.long_capacity);
  if (merges_long(shape, config)) longs.take_merges(schedule.long_merges, schedule.header->long_merges);
  return {std::move(shorts), std::move(longs)};
}

// Refused requests too, since their rows are filled with NaN.
inline void check_request_bounds(const PlanParams& plan) {
  const Header& header = *plan.schedule.header;
  EXPECT(header.fingerprint == plan.schedule.fingerprint && header.batch == plan.batch);
  EXPECT(header.tokens >= 0 && header.tokens <= plan.shape.max_tokens);
  int32_t refused = 0;
  for (const Request& request : std::span(plan.schedule.requests, plan.batch)) {
    EXPECT(request.q_begin >= 0 && request.q_len >= 0);
    EXPECT(request.q_begin + request.q_len <= plan.shape.max_tokens);
    EXPECT(request.kv_len >= kNone && request.kv_len <= plan.shape.max_kv_len);
    refused += request.kv_len == kNone;
  }
  EXPECT(header.refused == refused);
}

// Whatever the lengths were, a kernel that follows the list stays within its arrays.
inline void check_bounds(const PlanParams& plan, const List& list, int32_t table_rows) {
  const Shape& shape = plan.shape;
  const int64_t slots = list.slots();
  for (const WorkItem& item : list.items) {
    const Request& request = item.request;
    EXPECT(request.index >= 0 && request.index < table_rows && request.q_len <= shape.max_qo_len);
    EXPECT(request.first_key >= 0 && request.first_key <= request.kv_len);
    EXPECT(request.q_begin >= 0 && request.q_len > 0 && request.q_begin + request.q_len <= shape.max_tokens);
    EXPECT(request.packed_begin >= 0 && request.kv_len <= shape.max_kv_len);
    EXPECT(item.head >= 0 && item.head < list.heads);
    EXPECT(item.row_begin >= 0 && item.row_begin < request.q_len * shape.group());
    EXPECT(item.key_begin >= 0 && item.key_begin <= item.key_end && item.key_end <= request.kv_len);
    if (list.is_short) {
      EXPECT(item.key_begin >= request.first_key && request.q_len * shape.group() <= list.tile);
      EXPECT((item.key_begin - request.first_key) % list.step == 0 || item.key_begin == item.key_end);
    } else {
      EXPECT(item.key_begin % list.step == 0 && item.key_begin > request.first_key - list.step);
    }
    const int32_t rows = tile_rows(item, shape.group(), list.tile);
    EXPECT(item.slot == kNone || (item.slot >= list.states.narrow_begin &&
                                  item.slot + list.slots_for({item.key_begin, item.key_end}, rows) <= slots));
    EXPECT(rows <= list.partials.rows);
  }
  for (const MergeJob& job : list.merges) {
    EXPECT(job.first_slot >= 0 &&
           job.first_slot + job.slots * (list.segment_keys > 0 ? job.rows : 1) <= slots &&
           job.rows <= list.partials.rows);
    EXPECT(job.head >= 0 && job.head < list.heads);
    EXPECT(job.q_begin >= 0 &&
           job.q_begin + (job.row_begin + job.rows - 1) / shape.group() < shape.max_tokens);
  }
}

// The kernels walk an item's segments in order, and leave each state where the fold will look for it.
inline void check_segments(const WorkItem& item, int32_t group, int32_t segment_keys) {
  constexpr int32_t kIndex = INT32_MAX;
  const int32_t count = greater(1, segments_in({item.key_begin, item.key_end}, segment_keys));
  for (int32_t done : {0, lesser(1, count - 1), count / 2, count - 1}) {
    WorkItem segment = item;
    narrow_to_segment(segment, kIndex, done, group, segment_keys);
    const int32_t number = item.key_begin / segment_keys + done;
    const bool is_last = done == count - 1;
    EXPECT(segment.key_begin == (done == 0 ? item.key_begin : number * segment_keys));
    EXPECT(segment.key_end == (is_last ? item.key_end : (number + 1) * segment_keys));
    EXPECT(segment.next == (is_last ? item.next : kIndex));
    const int32_t fold = count == 1 ? kNone : done == 0 ? kOpensFold : is_last ? kClosesFold : kExtendsFold;
    EXPECT(segment.slot ==
           (item.slot == kNone ? fold : item.slot + done * tile_rows(item, group, kLongRows)));
  }
}

// A token's sums are in the same order in every batch only if one kernel takes its keys in fixed blocks and
// segments.
inline void check_invariance(const PlanParams& plan, const List& list) {
  const Config& config = plan.config;
  if (!plan.shape.invariant) return;
  EXPECT(!launches_short(plan.shape, config) && config.cluster == 0 && !config.fp8_products);
  EXPECT(config.segment_keys % config.long_step == 0 && (config.segment_keys > 0 || !config.splits_long));
  for (const WorkItem& item : list.items) {
    EXPECT(!list.is_short && item.key_begin % config.long_step == 0);
    if (config.segment_keys == 0) continue;
    EXPECT(config.long_workers * tile_rows(item, plan.shape.group(), kLongRows) <= list.states.narrow_begin);
    check_segments(item, plan.shape.group(), config.segment_keys);
  }
}

// The steps of a list's tiles before any is cut.
struct Work {
  int64_t total = 0, longest = 0, tiles = 0;
};

// One tile's pieces take each of its `keys` once, and each of its rows has exactly one writer.
inline void check_tile(std::vector<WorkItem> items, std::vector<MergeJob> jobs, const List& list,
                       int32_t cluster, int64_t rows, KeyRange keys) {
  std::ranges::stable_sort(items, {}, &WorkItem::key_begin);
  // A cluster merges its pieces itself, and needs every one of its CTAs to take part.
  EXPECT(cluster > 0 ? std::ssize(items) == cluster : !items.empty());
  const bool merged = cluster == 0 && items.size() > 1;
  int32_t covered = keys.begin;
  for (const WorkItem& item : items) {
    EXPECT(item.key_begin == covered && (item.slot != kNone) == merged);
    EXPECT(!merged || item.key_end > item.key_begin);
    covered = item.key_end;
  }
  EXPECT(covered == keys.end);

  std::ranges::sort(jobs, {}, &MergeJob::share);
  EXPECT(jobs.empty() != merged);
  for (int32_t share = 0; const MergeJob& job : jobs) {
    EXPECT(job.share == share++ && job.shares == std::ssize(jobs) && job.rows == rows);
    if (list.segment_keys > 0) {
      EXPECT(job.slots == segments_in(keys, list.segment_keys));
      continue;
    }
    EXPECT(job.slots == std::ssize(items) && job.first_slot == items.back().slot);
    EXPECT(job.first_slot + job.slots - 1 == items.front().slot);
  }
  if (!merged || list.segment_keys == 0) return;
  for (int64_t slot = jobs.front().first_slot; const WorkItem& item : items) {
    EXPECT(item.slot == slot && (item.key_begin == keys.begin || item.key_begin % list.segment_keys == 0));
    slot += list.slots_for({item.key_begin, item.key_end}, rows);
  }
  for (const MergeJob& job : jobs) EXPECT(job.first_slot == jobs.front().first_slot);
}

// From the first key that a tile's first token sees to the last that its last token sees.
inline KeyRange visible_keys(const Shape& shape, const Request& request, int64_t row, int64_t rows) {
  const int64_t cached = request.kv_len - request.q_len;
  const int64_t first = cached + row / shape.group(), last = cached + (row + rows - 1) / shape.group();
  return {static_cast<int32_t>(greater<int64_t>(request.first_key, first - shape.window_left)),
          shape.causal ? static_cast<int32_t>(greater<int64_t>(0, last + 1)) : request.kv_len};
}

// Each visible (row, head, key) is in exactly one item, and there are no other items or merge jobs.
inline Work check_coverage(const PlanParams& plan, std::span<const Request> requests, const List& list) {
  using Tile = std::tuple<int64_t, int64_t, int32_t>;  // q_begin, row_begin, head
  std::map<Tile, std::pair<std::vector<WorkItem>, std::vector<MergeJob>>> tiles;
  std::map<int64_t, int64_t> slots;  // from the first to the count
  for (const WorkItem& item : list.items) {
    tiles[{item.request.q_begin, item.row_begin, item.head}].first.push_back(item);
    const int64_t count =
        list.slots_for({item.key_begin, item.key_end}, tile_rows(item, plan.shape.group(), list.tile));
    EXPECT(item.slot == kNone || slots.emplace(item.slot, count).second);
  }
  for (int64_t end = 0; const auto [first, count] : slots) EXPECT(std::exchange(end, first + count) <= first);
  for (const MergeJob& job : list.merges) tiles[{job.q_begin, job.row_begin, job.head}].second.push_back(job);

  Work work;
  for (const Request& request : requests) {
    const int64_t all_rows = request.q_len * plan.shape.group();
    if (request.kv_len == kNone || (all_rows <= plan.config.short_rows) != list.is_short) continue;
    for (int64_t row = 0; row < all_rows; row += list.tile) {
      const int64_t rows = std::min<int64_t>(list.tile, all_rows - row);
      // No block that lies wholly before the window is scheduled. The long list rounds down to a block.
      KeyRange keys = visible_keys(plan.shape, request, row, rows);
      if (!list.is_short) keys.begin -= keys.begin % list.step;
      const int64_t cost = list.cost(keys.end - keys.begin);
      work = {work.total + list.heads * cost, greater(work.longest, cost), work.tiles + list.heads};
      for (int32_t head = 0; head < list.heads; ++head) {
        const auto tile = tiles.extract({request.q_begin, row, head});
        EXPECT(!tile.empty());
        const auto& [items, jobs] = tile.mapped();
        for (const WorkItem& item : items) EXPECT(item.request == request);
        check_tile(items, jobs, list, plan.config.cluster, rows, keys);
      }
    }
  }
  EXPECT(tiles.empty());
  return work;
}

// Returns the lists, once they have passed the checks that hold for any input.
inline std::pair<List, List> safe_lists_of(const PlanParams& plan, int32_t table_rows) {
  check_request_bounds(plan);
  auto lists = lists_of(plan);
  for (const List* list : {&lists.first, &lists.second}) {
    check_bounds(plan, *list, table_rows);
    check_invariance(plan, *list);
  }
  return lists;
}

}  // namespace kernrt::attention::test
