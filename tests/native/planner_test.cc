// Properties of attention's schedules, over seeded random batches. Takes the number of batches.
#include "kernels/attention/planner.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "tests/native/expect.h"

using namespace kernrt;
using namespace kernrt::attention;

namespace {

constexpr Gpu kGpus[] = {
    {.arch = 90, .sm_count = 132, .shared_bytes_per_sm = 228 * 1024},
    {.arch = 90, .sm_count = 114, .shared_bytes_per_sm = 228 * 1024},
    {.arch = 90, .sm_count = 16, .shared_bytes_per_sm = 228 * 1024},
    {.arch = 90, .sm_count = kMaxCtas + 10, .shared_bytes_per_sm = 228 * 1024},
    {.arch = 80, .sm_count = 108, .shared_bytes_per_sm = 164 * 1024},
    {.arch = 86, .sm_count = 46, .shared_bytes_per_sm = 100 * 1024},
};

std::mt19937_64 generator;
int current_seed = 0;

// How many batches took each path, so that a change of tuning cannot leave a check with nothing to check.
struct {
  int clusters, short_cuts, long_cuts, whole_long_tiles, divided_sms;
} reached;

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
  int32_t sms = 0;  // none on the CPU
  std::vector<int64_t> kv_lens, qo_indptr{0};

  int32_t size() const { return static_cast<int32_t>(kv_lens.size()); }
  int64_t q_len(int32_t index) const { return qo_indptr[index + 1] - qo_indptr[index]; }
  int64_t rows(int32_t index) const { return q_len(index) * shape.group(); }
  bool is_refused(int32_t index) const { return kv_lens[index] < 0 || kv_lens[index] > shape.max_kv_len; }
  bool is_short(int32_t index) const { return rows(index) <= config.short_rows; }
};

Batch random_batch() {
  Batch batch;
  const int32_t kv_heads = one_of({1, 2, 3, 8, 32, 400}), group = one_of({1, 2, 4, 7, 8, 16, 24, 71, 130});
  const int32_t qo_heads = kv_heads * (kv_heads > 8 ? 1 : group), head_dim = one_of({64, 128, 192, 256});
  const int64_t size = length_up_to(one_of({4, 60, 900})), most_keys = one_of({40, 5000, 200000, kMaxKvLen});
  const int64_t most_queries = one_of({1, 1, 8, 300, 3000}), prompts_one_in = one_of({1, 1, 10});
  const bool uniform = one_of({false, false, true});
  int64_t kv_len = 0, q_len = 0, max_kv_len = 0, max_qo_len = 0;
  for (int64_t index = 0; index < size; ++index) {
    if (index == 0 || !uniform) {
      const bool decodes = most_queries == 1 || index > 100 || index % prompts_one_in != 0;
      q_len = decodes ? 1 : length_up_to(most_queries);
      kv_len = one_of({false, false, false, true}) && !decodes ? q_len : length_up_to(most_keys);
    }
    batch.kv_lens.push_back(kv_len);
    batch.qo_indptr.push_back(batch.qo_indptr.back() + q_len);
    max_kv_len = greater(max_kv_len, kv_len);
    max_qo_len = greater(max_qo_len, q_len);
    if (batch.qo_indptr.back() * qo_heads > 500000) break;
  }
  const auto max_tokens = static_cast<int32_t>(batch.qo_indptr.back() + one_of({0, 0, 50}));
  const bool promises = one_of({false, true});
  batch.shape = {.qo_heads = qo_heads,
                 .kv_heads = kv_heads,
                 .head_dim = head_dim,
                 .head_dim_v = head_dim == 192 ? 128 : head_dim,
                 .dtype = DType::kBFloat16,
                 .causal = one_of({false, true}),
                 .batch = batch.size() + one_of({0, 0, 9}),
                 .max_tokens = max_tokens,
                 .max_qo_len = promises ? static_cast<int32_t>(max_qo_len) : max_tokens,
                 .max_kv_len = promises ? static_cast<int32_t>(max_kv_len) : kMaxKvLen};
  if (one_of({false, true})) {
    batch.overrides = {.ctas = one_of({0, 0, 1, 3, 17, 200, kMaxCtas}),
                       .heads_per_cta = one_of({0, 1, 2, 4}),
                       .min_share = one_of({0, 1, 5}),
                       .cluster = one_of({-1, 0, 2, 16}),
                       .portable = one_of({0, 0, 0, 1}),
                       .sm_bytes_per_ns = one_of({-1, 0, 1, 100, 5000})};
  }
  if (const size_t device = generator() % (std::size(kGpus) + 1); device < std::size(kGpus)) {
    batch.config = choose(batch.shape, kGpus[device], batch.overrides);
    batch.sms = kGpus[device].sm_count;
  } else {
    batch.config = choose_for_cpu(batch.shape, batch.overrides);
  }
  return batch;
}

// A GPU's threads run a for_each in any order.
struct BackwardTeam : SerialTeam {
  template <class Body>
  void for_each(int32_t count, Body body) {
    while (count-- > 0) body(count);
  }
};

// A schedule whose arrays are dirty allocations of their own, so that the sanitizer sees each one's end.
class Planned {
 public:
  explicit Planned(const Batch& batch) : schedule(reinterpret_cast<void*>(kBase), batch.shape, batch.config) {
    const auto end = reinterpret_cast<uintptr_t>(schedule.first_tasks + batch.shape.batch);
    EXPECT(static_cast<int64_t>(end - kBase) <= WorkspaceSize(batch.shape).bytes(batch.shape));
    separate(schedule.header, schedule.short_items);
    separate(schedule.short_items, schedule.short_merges);
    separate(schedule.short_merges, schedule.long_items);
    separate(schedule.long_items, schedule.long_merges);
    separate(schedule.long_merges, schedule.requests);
    separate(schedule.requests, schedule.short_spans);
    separate(schedule.short_spans, schedule.long_spans);
    separate(schedule.long_spans, schedule.takers);
    separate(schedule.takers, schedule.first_tasks);
    separate(schedule.first_tasks, reinterpret_cast<void*>(end));
    const PlanParams params{.shape = batch.shape,
                            .config = batch.config,
                            .schedule = schedule,
                            .batch = batch.size(),
                            .kv_lens = {batch.kv_lens.data(), 1, true},
                            .qo_indptr = {batch.qo_indptr.data(), 1, true}};
    SerialTeam forward;
    BackwardTeam backward;
    one_of({false, true}) ? plan(params, forward) : plan(params, backward);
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

// What a run's launches would read of one list.
struct List {
  bool is_short;
  int32_t tile, step;  // rows and keys
  int32_t heads;       // that have items of their own
  Partials partials;
  std::vector<WorkItem> items;
  std::vector<MergeJob> merges;
  std::vector<int64_t> loads;  // of the workers, in steps

  int64_t cost(int64_t keys) const { return kItemCost + greater<int64_t>(1, ceil_div(keys, step)); }
  int64_t greatest_load() const { return loads.empty() ? 0 : std::ranges::max(loads); }
  int64_t busy_workers() const { return std::ssize(loads) - std::ranges::count(loads, 0); }

  // That the scratch has room for.
  int64_t slots(const Shape& shape) const {
    const int64_t bytes =
        reinterpret_cast<intptr_t>(partials.lse) - reinterpret_cast<intptr_t>(partials.values);
    return bytes / sizeof(float) / greater(1, partials.heads * partials.rows * shape.head_dim_v);
  }

  void follow_chains(const WorkItem* array, int32_t workers, int32_t capacity) {
    std::vector<bool> visited(workers + capacity);
    loads.resize(workers);
    for (int32_t worker = 0; worker < workers; ++worker) {
      if (array[worker].request_index == kNone) continue;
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

std::pair<List, List> lists_of(const Batch& batch, const Schedule& schedule) {
  const Shape& shape = batch.shape;
  const Config& config = batch.config;
  const Scratch scratch(nullptr, shape, config);
  EXPECT(scratch.bytes <= Scratch(nullptr, shape, choose_largest(shape, batch.overrides)).bytes);
  EXPECT(scratch.short_partials.heads == shape.kv_heads && scratch.long_partials.heads == 1);
  EXPECT(schedule.header->long_merges >= 0 && schedule.header->long_merges <= config.long_workers);

  List shorts{true, config.short_rows, config.short_step, 1, scratch.short_partials};
  if (launches_short(shape, config))
    shorts.follow_chains(schedule.short_items, config.short_workers, shape.batch);
  if (merges_short(shape, config)) shorts.take_merges(schedule.short_merges, config.short_workers);
  List longs{false, kLongRows, config.long_step, shape.kv_heads, scratch.long_partials};
  if (launches_long(shape, config))
    longs.follow_chains(schedule.long_items, config.long_workers, schedule.long_capacity);
  if (merges_long(shape, config)) longs.take_merges(schedule.long_merges, schedule.header->long_merges);
  return {std::move(shorts), std::move(longs)};
}

// Whatever the lengths were, a kernel that follows the list stays within its arrays.
void check_bounds(const Batch& batch, const List& list) {
  const Shape& shape = batch.shape;
  const int64_t slots = list.slots(shape);
  for (const WorkItem& item : list.items) {
    const Request& request = item.request;
    EXPECT(item.request_index >= 0 && item.request_index < batch.size());
    EXPECT(request.q_begin >= 0 && request.q_len > 0 && request.q_begin + request.q_len <= shape.max_tokens);
    EXPECT(request.packed_begin >= 0 && request.kv_len <= shape.max_kv_len);
    EXPECT(item.head >= 0 && item.head < list.heads);
    EXPECT(item.row_begin >= 0 && item.row_begin < request.q_len * shape.group());
    EXPECT(item.key_begin >= 0 && item.key_begin <= item.key_end && item.key_end <= request.kv_len);
    EXPECT(item.key_begin % list.step == 0 || item.key_begin == item.key_end);
    EXPECT(item.slot >= kNone && item.slot < slots);
    EXPECT(tile_rows(item, shape.group(), list.tile) <= list.partials.rows);
  }
  for (const MergeJob& job : list.merges) {
    EXPECT(job.first_slot >= 0 && job.first_slot + job.slots <= slots && job.rows <= list.partials.rows);
    EXPECT(job.head >= 0 && job.head < list.heads);
    EXPECT(job.q_begin >= 0 &&
           job.q_begin + (job.row_begin + job.rows - 1) / shape.group() < shape.max_tokens);
  }
}

// The steps of a list's tiles before any is cut.
struct Work {
  int64_t total = 0, longest = 0, tiles = 0;
};

// One tile's pieces take each of its `visible` keys once, and each of its rows has exactly one writer.
void check_tile(std::vector<WorkItem> items, std::vector<MergeJob> jobs, int32_t cluster, int64_t rows,
                int64_t visible) {
  std::ranges::stable_sort(items, {}, &WorkItem::key_begin);
  // A cluster merges its pieces itself, and needs every one of its CTAs to take part.
  EXPECT(cluster > 0 ? std::ssize(items) == cluster : !items.empty());
  const bool merged = cluster == 0 && items.size() > 1;
  int32_t covered = 0;
  for (const WorkItem& item : items) {
    EXPECT(item.key_begin == covered && (item.slot != kNone) == merged);
    EXPECT(!merged || item.key_end > item.key_begin);
    covered = item.key_end;
  }
  EXPECT(covered == visible);

  std::ranges::sort(jobs, {}, &MergeJob::share);
  EXPECT(jobs.empty() != merged);
  for (int32_t share = 0; const MergeJob& job : jobs) {
    EXPECT(job.share == share++ && job.shares == std::ssize(jobs) && job.rows == rows);
    EXPECT(job.slots == std::ssize(items) && job.first_slot == items.back().slot);
    EXPECT(job.first_slot + job.slots - 1 == items.front().slot);
  }
}

// Each visible (row, head, key) is in exactly one item, and there are no other items or merge jobs.
Work check_coverage(const Batch& batch, const List& list) {
  using Tile = std::tuple<int64_t, int64_t, int32_t>;  // q_begin, row_begin, head
  std::map<Tile, std::pair<std::vector<WorkItem>, std::vector<MergeJob>>> tiles;
  std::set<int32_t> slots;
  for (const WorkItem& item : list.items) {
    tiles[{item.request.q_begin, item.row_begin, item.head}].first.push_back(item);
    EXPECT(item.slot == kNone || slots.insert(item.slot).second);
  }
  for (const MergeJob& job : list.merges) tiles[{job.q_begin, job.row_begin, job.head}].second.push_back(job);

  Work work;
  int64_t keys_before = 0;
  for (int32_t index = 0; index < batch.size(); ++index) {
    const int64_t kv_len = batch.kv_lens[index], q_len = batch.q_len(index);
    const int64_t packed_begin = std::min<int64_t>(keys_before, INT32_MAX);
    keys_before += std::clamp<int64_t>(kv_len, 0, INT32_MAX);
    if (batch.is_refused(index) || batch.is_short(index) != list.is_short) continue;
    for (int64_t row = 0; row < batch.rows(index); row += list.tile) {
      const int64_t rows = std::min<int64_t>(list.tile, batch.rows(index) - row);
      const int64_t later_tokens = q_len - 1 - (row + rows - 1) / batch.shape.group();
      const int64_t visible = batch.shape.causal ? std::max<int64_t>(0, kv_len - later_tokens) : kv_len;
      work = {work.total + list.heads * list.cost(visible), greater(work.longest, list.cost(visible)),
              work.tiles + list.heads};
      for (int32_t head = 0; head < list.heads; ++head) {
        const auto tile = tiles.extract({batch.qo_indptr[index], row, head});
        EXPECT(!tile.empty());
        const auto& [items, jobs] = tile.mapped();
        for (const WorkItem& item : items) {
          EXPECT(item.request_index == index && item.request.q_len == q_len && item.request.kv_len == kv_len);
          EXPECT(item.request.packed_begin == packed_begin);
        }
        check_tile(items, jobs, batch.config.cluster, rows, visible);
      }
    }
  }
  EXPECT(tiles.empty());
  return work;
}

// An eighth of the workers may idle, a cut may move by 1/32 of a share at either end, and a cut request is
// started twice. Where requests are fewer than workers, their starts are not weighed.
void check_short_balance(const Batch& batch, const List& list, Work work, int32_t workers) {
  const Config& config = batch.config;
  if (config.cluster == 0) {
    const int64_t share = greater<int64_t>(2 * config.min_share - 1, ceil_div(8 * work.total, 7 * workers));
    const int64_t starts = work.tiles < workers ? lesser(share, work.tiles) : 2;
    EXPECT(list.greatest_load() <= share + share / 16 + starts * kItemCost);
    return;
  }
  for (int32_t worker = 0; worker < std::ssize(list.loads); ++worker) {
    if (list.loads[worker] == 0) continue;
    EXPECT(list.loads[worker] <= list.cost(ceil_div(batch.kv_lens[worker / config.cluster], config.cluster)));
  }
}

// As above, and a cut at either end must repay its merge. Where none is allowed, one tile may be in excess.
void check_long_balance(const Batch& batch, const List& list, Work work, int32_t workers) {
  const int64_t share = ceil_div(work.total, workers);
  const int64_t uncut = batch.config.splits_long ? 0 : work.longest;
  EXPECT(list.greatest_load() <= share + share / 32 + 2 * (kItemCost + kMergeCost) + uncut);
}

// Lists that were planned to run side by side must both be resident at once.
void check_division(const Batch& batch, const List& shorts, const List& longs, Division division) {
  const Config& config = batch.config;
  EXPECT(division.short_workers > 0 && division.short_workers <= config.short_workers);
  EXPECT(division.long_workers > 0 && division.long_workers <= config.long_workers);
  EXPECT(shorts.busy_workers() <= division.short_workers && longs.busy_workers() <= division.long_workers);
  if (division.short_workers == config.short_workers && division.long_workers == config.long_workers) return;
  EXPECT(config.overlap);
  const int32_t short_ctas = division.short_workers * (batch.shape.kv_heads / config.heads_per_cta);
  EXPECT(division.long_workers + ceil_div(short_ctas, config.overlap.short_ctas_per_sm) <= batch.sms);
  ++reached.divided_sms;
}

void check_valid_batch(const Batch& batch) {
  const Planned planned(batch);
  const Header& header = *planned.schedule.header;
  EXPECT(header.fingerprint == planned.schedule.fingerprint && header.refused == 0);
  EXPECT(header.batch == batch.size() && header.tokens == batch.qo_indptr.back());
  const auto [shorts, longs] = lists_of(batch, planned.schedule);
  check_bounds(batch, shorts);
  check_bounds(batch, longs);
  const Work short_work = check_coverage(batch, shorts), long_work = check_coverage(batch, longs);
  const Division division = divide_sms(batch.shape, batch.config, short_work.total, long_work.total);
  check_division(batch, shorts, longs, division);
  check_short_balance(batch, shorts, short_work, division.short_workers);
  check_long_balance(batch, longs, long_work, division.long_workers);

  reached.clusters += batch.config.cluster > 1;
  reached.short_cuts += !shorts.merges.empty();
  reached.long_cuts += !longs.merges.empty();
  reached.whole_long_tiles += !longs.items.empty() && longs.merges.empty();
}

// Bad lengths cost only their own requests.
void check_bad_lengths(Batch batch) {
  std::set<int32_t> bad;
  for (int32_t index = 0; index < batch.size(); ++index) {
    if (generator() % 4 != 0) continue;
    batch.kv_lens[index] = one_of<int64_t>(
        {-1, batch.shape.max_kv_len + 1, INT64_MAX, INT64_MIN, batch.kv_lens[index] + (int64_t{1} << 32)});
    bad.insert(index);
  }
  const Planned planned(batch);
  EXPECT(planned.schedule.header->refused == std::ssize(bad));
  for (int32_t index : bad) {
    const Request& request = planned.schedule.requests[index];
    EXPECT(request.kv_len == kNone && request.q_begin == batch.qo_indptr[index]);
    EXPECT(request.q_len == batch.q_len(index));
  }
  const auto [shorts, longs] = lists_of(batch, planned.schedule);
  for (const List* list : {&shorts, &longs}) {
    check_bounds(batch, *list);
    check_coverage(batch, *list);
  }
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
  const auto [shorts, longs] = lists_of(batch, planned.schedule);
  check_bounds(batch, shorts);
  check_bounds(batch, longs);
}

// The commonest prefill, at sizes that the random batches leave out.
void check_prompt(const Gpu& gpu, int32_t tokens) {
  Batch batch{.shape = {32, 8, 128, 128, DType::kBFloat16, true, 1, tokens, tokens, tokens},
              .sms = gpu.sm_count,
              .kv_lens = {tokens},
              .qo_indptr = {0, tokens}};
  batch.config = choose(batch.shape, gpu);
  check_valid_batch(batch);
}

}  // namespace

int main(int, char** arguments) {
  const int count = std::atoi(arguments[1]);
  std::atexit([] { std::printf("%d batches passed\n", current_seed); });
  for (; current_seed < count; ++current_seed) {
    generator.seed(current_seed);
    const Batch batch = random_batch();
    check_valid_batch(batch);
    check_bad_lengths(batch);
    check_malformed_batch(batch);
  }
  EXPECT(reached.clusters > 0 && reached.short_cuts > 0 && reached.long_cuts > 0);
  EXPECT(reached.whole_long_tiles > 0 && reached.divided_sms > 0);
  for (const Gpu& gpu : kGpus) {
    for (int32_t tokens : {4096, 32768}) check_prompt(gpu, tokens);
  }
}
