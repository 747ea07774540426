// Properties of attention's schedules, over seeded random batches. Takes the number of batches.
#include "kernels/attention/planner.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <queue>
#include <random>
#include <set>
#include <vector>

#include "tests/native/expect.h"

using namespace kernrt;
using namespace kernrt::attention;

namespace {

constexpr Gpu kGpus[] = {
    {.arch = 90, .sm_count = 132, .shared_bytes_per_sm = 228 * 1024},
    {.arch = 80, .sm_count = 108, .shared_bytes_per_sm = 164 * 1024},
    {.arch = 86, .sm_count = 46, .shared_bytes_per_sm = 100 * 1024},
};

std::mt19937_64 generator;
int current_seed = 0;

template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[generator() % choices.size()];
}

// From 0 to `most`, with every order of magnitude as likely.
int64_t length_up_to(int64_t most) {
  return static_cast<int64_t>(std::pow(most + 2., static_cast<double>(generator() >> 11) * 0x1p-53)) - 1;
}

struct Batch {
  Shape shape;
  Overrides overrides;
  Config config;
  std::vector<int64_t> kv_lens, qo_indptr{0};

  int32_t size() const { return static_cast<int32_t>(kv_lens.size()); }
  int64_t q_len(int32_t index) const { return qo_indptr[index + 1] - qo_indptr[index]; }
  int64_t rows(int32_t index) const { return q_len(index) * shape.group(); }
  bool is_short(int32_t index) const { return rows(index) <= config.short_rows; }
};

Batch random_batch() {
  Batch batch;
  const int64_t size = length_up_to(one_of({4, 60, 900})), most_keys = one_of({40, 5000, 200000, kMaxKvLen});
  const int64_t most_queries = one_of({1, 1, 8, 300, 3000});
  const bool uniform = one_of({false, false, true});
  int64_t kv_len = 0, q_len = 0, max_kv_len = 0, max_qo_len = 0;
  for (int64_t index = 0; index < size; ++index) {
    if (index == 0 || !uniform) {
      kv_len = length_up_to(most_keys);
      q_len = most_queries == 1 || index > 100 ? 1 : length_up_to(most_queries);
    }
    batch.kv_lens.push_back(kv_len);
    batch.qo_indptr.push_back(batch.qo_indptr.back() + q_len);
    max_kv_len = greater(max_kv_len, kv_len);
    max_qo_len = greater(max_qo_len, q_len);
    if (batch.qo_indptr.back() > 20000) break;
  }
  const int32_t kv_heads = one_of({1, 2, 3, 8, 32, 400}), group = one_of({1, 2, 4, 7, 8, 16, 24, 71, 130});
  const auto max_tokens = static_cast<int32_t>(batch.qo_indptr.back() + one_of({0, 0, 50}));
  const bool promises = one_of({false, true});
  batch.shape = {.qo_heads = kv_heads * (kv_heads > 8 ? 1 : group),
                 .kv_heads = kv_heads,
                 .head_dim = one_of({64, 128, 256}),
                 .dtype = DType::kBFloat16,
                 .causal = one_of({false, true}),
                 .batch = batch.size() + one_of({0, 0, 9}),
                 .max_tokens = max_tokens,
                 .max_qo_len = promises ? static_cast<int32_t>(max_qo_len) : max_tokens,
                 .max_kv_len = promises ? static_cast<int32_t>(max_kv_len) : kMaxKvLen};
  if (one_of({false, false, true})) {
    batch.overrides = {one_of({0, 1, 3, 17, kMaxCtas}), one_of({0, 1, 2, 4}), one_of({0, 1, 5}),
                       one_of({-1, 0, 2, 16})};
  }
  const size_t device = generator() % (std::size(kGpus) + 1);
  batch.config = device < std::size(kGpus) ? choose(batch.shape, kGpus[device], batch.overrides)
                                           : choose_for_cpu(batch.shape, batch.overrides);
  return batch;
}

// A schedule whose arrays are dirty allocations of their own, so that the sanitizer sees each one's end.
class Planned {
 public:
  explicit Planned(const Batch& batch) : schedule(reinterpret_cast<void*>(kBase), batch.shape, batch.config) {
    const auto end = reinterpret_cast<uintptr_t>(schedule.long_entries + batch.shape.batch);
    EXPECT(static_cast<int64_t>(end - kBase) <= WorkspaceSize(batch.shape.group()).bytes(batch.shape));
    separate(schedule.header, schedule.short_items);
    separate(schedule.short_items, schedule.short_merges);
    separate(schedule.short_merges, schedule.long_items);
    separate(schedule.long_items, schedule.long_merges);
    separate(schedule.long_merges, schedule.requests);
    separate(schedule.requests, schedule.short_entries);
    separate(schedule.short_entries, schedule.long_entries);
    separate(schedule.long_entries, reinterpret_cast<void*>(end));
    SerialTeam team;
    plan({batch.shape,
          batch.config,
          schedule,
          batch.size(),
          {batch.kv_lens.data(), 1, true},
          {batch.qo_indptr.data(), 1, true}},
         team);
  }

  // The short items that a worker's CTAs follow.
  std::vector<WorkItem> chain(int32_t worker) const {
    std::vector<WorkItem> items;
    if (schedule.short_items[worker].request_index == kNone) return items;
    for (int32_t at = worker; at != kNone; at = schedule.short_items[at].next) {
      EXPECT(std::ssize(items) < schedule.header->batch);
      items.push_back(schedule.short_items[at]);
    }
    return items;
  }

  Schedule schedule;

 private:
  static constexpr uintptr_t kBase = 4096;

  template <class T>
  void separate(T*& array, const void* next) {
    const auto address = reinterpret_cast<uintptr_t>(array);
    EXPECT(address % alignof(T) == 0 && address <= reinterpret_cast<uintptr_t>(next));
    const size_t bytes = reinterpret_cast<uintptr_t>(next) - address;
    array = static_cast<T*>(std::memset(memory_.emplace_back(new char[bytes]).get(), 0x7f, bytes));
  }

  std::vector<std::unique_ptr<char[]>> memory_;
};

struct List {
  bool is_short;
  int32_t tile, step;  // rows and keys
  int32_t partial_rows;
  int64_t slots;  // that the scratch has room for
  std::vector<WorkItem> items;
  std::vector<MergeJob> merges;
};

std::vector<List> lists_of(const Batch& batch, const Planned& planned) {
  const Schedule& schedule = planned.schedule;
  const Scratch scratch(nullptr, batch.shape, batch.config);
  EXPECT(scratch.bytes <= Scratch(nullptr, batch.shape, choose_largest(batch.shape, batch.overrides)).bytes);
  auto slots_of = [&](const Partials& partials) {
    const int64_t floats =
        (reinterpret_cast<intptr_t>(partials.lse) - reinterpret_cast<intptr_t>(partials.values)) / 4;
    return floats / greater(1, batch.shape.kv_heads * partials.rows * batch.shape.head_dim);
  };
  List shorts{true, batch.config.short_rows, batch.config.short_step, scratch.short_partials.rows,
              slots_of(scratch.short_partials)};
  for (int32_t worker = 0; worker < batch.config.short_workers; ++worker) {
    for (const WorkItem& item : planned.chain(worker)) shorts.items.push_back(item);
    if (batch.config.cluster == 0 && schedule.short_merges[worker].slots > 0) {
      shorts.merges.push_back(schedule.short_merges[worker]);
    }
  }
  const List longs{false,
                   kLongRows,
                   kLongStep,
                   scratch.long_partials.rows,
                   slots_of(scratch.long_partials),
                   {schedule.long_items, schedule.long_items + schedule.header->long_items},
                   {schedule.long_merges, schedule.long_merges + schedule.header->long_merges}};
  // A run launches only what these two allow.
  EXPECT(shorts.items.empty() || may_have_short(batch.shape, batch.config));
  EXPECT(longs.items.empty() || may_have_long(batch.shape, batch.config));
  return {shorts, longs};
}

// Whatever the lengths were, a kernel that follows the list stays within its arrays.
void check_bounds(const Batch& batch, const List& list) {
  const Shape& shape = batch.shape;
  for (const WorkItem& item : list.items) {
    const Request& request = item.request;
    EXPECT(item.request_index >= 0 && item.request_index < batch.size());
    EXPECT(request.q_begin >= 0 && request.q_len > 0 && request.q_begin + request.q_len <= shape.max_tokens);
    EXPECT(request.packed_begin >= 0 && request.kv_len <= shape.max_kv_len);
    EXPECT(item.row_begin >= 0 && item.row_begin < request.q_len * shape.group());
    EXPECT(item.key_begin >= 0 && item.key_begin <= item.key_end && item.key_end <= request.kv_len);
    EXPECT(item.key_begin % list.step == 0 || item.key_begin == item.key_end);
    EXPECT(item.slot >= kNone && item.slot < list.slots);
    EXPECT(tile_rows(item, shape.group(), list.tile) <= list.partial_rows);
  }
  for (const MergeJob& job : list.merges) {
    EXPECT(job.first_slot >= 0 && job.first_slot + job.slots <= list.slots && job.rows <= list.partial_rows);
    EXPECT(job.q_begin >= 0 &&
           job.q_begin + (job.row_begin + job.rows - 1) / shape.group() < shape.max_tokens);
  }
}

// Each visible (row, key) is in exactly one item, and each row of the output has exactly one writer.
void check_coverage(const Batch& batch, const List& list) {
  using Tile = std::pair<int64_t, int64_t>;  // q_begin, row_begin
  std::map<Tile, std::vector<WorkItem>> pieces;
  std::map<Tile, std::vector<MergeJob>> merges;
  std::set<int32_t> slots;
  for (const WorkItem& item : list.items) {
    pieces[{item.request.q_begin, item.row_begin}].push_back(item);
    EXPECT(item.slot == kNone || slots.insert(item.slot).second);
  }
  for (const MergeJob& job : list.merges) merges[{job.q_begin, job.row_begin}].push_back(job);

  int64_t keys_before = 0;
  for (int32_t index = 0; index < batch.size(); keys_before += batch.kv_lens[index++]) {
    if (batch.is_short(index) != list.is_short) continue;
    const int64_t kv_len = batch.kv_lens[index], q_len = batch.q_len(index);
    for (int64_t row = 0; row < batch.rows(index); row += list.tile) {
      const Tile tile{batch.qo_indptr[index], row};
      const int64_t rows = std::min<int64_t>(list.tile, batch.rows(index) - row);
      const int64_t later_tokens = q_len - 1 - (row + rows - 1) / batch.shape.group();
      const int64_t visible = batch.shape.causal ? std::max<int64_t>(0, kv_len - later_tokens) : kv_len;
      std::vector<WorkItem>& items = pieces[tile];
      std::ranges::stable_sort(items, {}, &WorkItem::slot);
      // A cluster merges its pieces itself, and needs every one of its CTAs to take part.
      EXPECT(batch.config.cluster > 0 ? std::ssize(items) == batch.config.cluster : !items.empty());
      const bool merged = batch.config.cluster == 0 && items.size() > 1;
      int32_t covered = 0;
      for (const WorkItem& item : items) {
        EXPECT(item.request_index == index && item.request.q_len == q_len && item.request.kv_len == kv_len);
        EXPECT(item.request.packed_begin == std::min<int64_t>(keys_before, INT32_MAX));
        EXPECT(item.key_begin == covered && (item.slot != kNone) == merged);
        covered = item.key_end;
      }
      EXPECT(covered == visible);

      std::vector<MergeJob>& jobs = merges[tile];
      std::ranges::sort(jobs, {}, &MergeJob::share);
      EXPECT(jobs.empty() != merged);
      for (int32_t share = 0; const MergeJob& job : jobs) {
        EXPECT(job.share == share++ && job.shares == std::ssize(jobs) && job.rows == rows);
        EXPECT(job.slots == std::ssize(items) && job.first_slot == items.front().slot);
        EXPECT(job.first_slot + job.slots - 1 == items.back().slot);
      }
      pieces.erase(tile);
      merges.erase(tile);
    }
  }
  EXPECT(pieces.empty() && merges.empty());
}

// A cut may move by 1/32 of a share at either end, and a cut request is started twice.
void check_short_balance(const Batch& batch, const Planned& planned) {
  const Config& config = batch.config;
  auto cost = [&](int64_t keys) {
    return kItemCost + greater<int64_t>(1, ceil_div(keys, config.short_step));
  };
  int64_t total = 0;
  for (int32_t index = 0; index < batch.size(); ++index) {
    if (batch.rows(index) > 0 && batch.is_short(index)) total += cost(batch.kv_lens[index]);
  }
  const int64_t mean = greater<int64_t>(config.min_share, ceil_div(total, config.short_workers));
  for (int32_t worker = 0; worker < config.short_workers; ++worker) {
    int64_t load = 0;
    for (const WorkItem& item : planned.chain(worker)) load += cost(item.key_end - item.key_begin);
    if (config.cluster == 0) {
      EXPECT(load <= mean + mean / 16 + 2 * kItemCost);
    } else if (load > 0) {
      EXPECT(load <= cost(ceil_div(batch.kv_lens[worker / config.cluster], config.cluster)));
    }
  }
}

// The steps until the last CTA ends, when each item in turn goes to the first free one, and their mean.
std::pair<int64_t, int64_t> greedy_span_and_mean(const List& list, int32_t workers) {
  std::priority_queue free_at(std::greater<>{}, std::vector<int64_t>(workers));
  int64_t span = 0, total = 0;
  for (const WorkItem& item : list.items) {
    const int64_t steps = ceil_div(item.key_end - item.key_begin, kLongStep), end = free_at.top() + steps;
    free_at.pop();
    free_at.push(end);
    span = greater(span, end);
    total += steps;
  }
  return {span, ceil_div(total, workers)};
}

// Greedy scheduling ends within one item of the mean, and an item is under twice the mean without a mask.
void check_long_balance(const Batch& batch, const List& list) {
  int64_t unmasked = 0;
  for (int32_t index = 0; index < batch.size(); ++index) {
    if (batch.is_short(index)) continue;
    unmasked += ceil_div(batch.rows(index), kLongRows) * ceil_div(batch.kv_lens[index], kLongStep);
  }
  const auto [span, mean] = greedy_span_and_mean(list, batch.config.long_workers);
  EXPECT(span <= mean + 2 * greater(kMinLongPiece, ceil_div(unmasked, batch.config.long_workers)));
}

void check_valid_batch(const Batch& batch) {
  const Planned planned(batch);
  const Header& header = *planned.schedule.header;
  EXPECT(header.fingerprint == planned.schedule.fingerprint && header.refused == 0);
  EXPECT(header.batch == batch.size() && header.tokens == batch.qo_indptr.back());
  const std::vector<List> lists = lists_of(batch, planned);
  for (const List& list : lists) {
    check_bounds(batch, list);
    check_coverage(batch, list);
  }
  check_short_balance(batch, planned);
  check_long_balance(batch, lists[1]);
}

void check_malformed_batch(Batch batch) {
  const int64_t tokens = batch.shape.max_tokens, one_in = one_of({1, 3, 30});
  for (std::vector<int64_t>* array : {&batch.kv_lens, &batch.qo_indptr}) {
    for (int64_t& value : *array) {
      if (generator() % one_in != 0) continue;
      value =
          one_of<int64_t>({0, 0, tokens, tokens, length_up_to(tokens), batch.shape.max_kv_len, -1, tokens + 1,
                           INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN, value + (int64_t{1} << 32)});
    }
  }
  const Planned planned(batch);
  EXPECT(planned.schedule.header->tokens >= 0 && planned.schedule.header->tokens <= tokens);
  for (const List& list : lists_of(batch, planned)) check_bounds(batch, list);
}

// One causal prompt has tiles of every length, so taking the longest first leaves little idle time.
void check_prompt_balance(const Gpu& gpu, int32_t tokens) {
  Batch batch{.shape = {32, 8, 128, DType::kBFloat16, true, 1, tokens, tokens, tokens},
              .kv_lens = {tokens},
              .qo_indptr = {0, tokens}};
  batch.config = choose(batch.shape, gpu);
  const auto [span, mean] =
      greedy_span_and_mean(lists_of(batch, Planned(batch))[1], batch.config.long_workers);
  EXPECT(span <= mean + mean / 10);
}

}  // namespace

int main(int, char** arguments) {
  const int count = std::atoi(arguments[1]);
  std::atexit([] { std::printf("%d batches passed\n", current_seed); });
  for (; current_seed < count; ++current_seed) {
    generator.seed(current_seed);
    const Batch batch = random_batch();
    check_valid_batch(batch);
    check_malformed_batch(batch);
  }
  for (const Gpu& gpu : kGpus) {
    for (int32_t tokens : {4096, 16384}) check_prompt_balance(gpu, tokens);
  }
}
