// Properties of attention's schedules, over seeded random batches. Takes the number of batches.
#include "tests/native/schedule_checks.h"

using namespace kernrt;
using namespace kernrt::attention;
using namespace kernrt::attention::test;

namespace {

// How many batches took each path, so that a change of tuning cannot leave a check with nothing to check.
struct {
  int clusters, short_cuts, long_cuts, whole_long_tiles, divided_sms;
  int dear_items, short_windows, long_windows, long_invariant_tiles, cut_invariant_tiles, fp8_products;
} reached;

PlanParams planned(const Batch& batch, Memory& memory) {
  PlanParams params = memory.given(batch);
  params.config = batch.target.config_of(batch.shape);
  params.schedule = memory.schedule(batch.shape, params.config);
  AnyOrderTeam team;
  plan(params, team);
  return params;
}

// An eighth of the workers may idle, a cut may move by 1/32 of a share at either end, and a cut request is
// started twice. Where requests are fewer than workers, their starts are not weighed.
void check_short_balance(const PlanParams& plan, const List& list, Work work, int32_t workers) {
  const Config& config = plan.config;
  if (config.cluster == 0) {
    const int64_t total = work.total + work.tiles * greater(0, config.item_cost - kItemCost);
    const int64_t share = greater<int64_t>(2 * config.min_share - 1, ceil_div(8 * total, 7 * workers));
    const int64_t starts = work.tiles < workers ? lesser(share, work.tiles) : 2;
    EXPECT(list.greatest_load() <= share + share / 16 + starts * kItemCost);
    return;
  }
  for (int32_t worker = 0; worker < std::ssize(list.loads); ++worker) {
    if (list.loads[worker] == 0) continue;
    const Request& request = plan.schedule.requests[worker / config.cluster];
    EXPECT(list.loads[worker] <= list.cost(ceil_div(request.kv_len - request.first_key, config.cluster)));
  }
}

// As above, and a cut at either end must repay its merge. Where one may be refused, one tile may be in
// excess.
void check_long_balance(const PlanParams& plan, const List& list, Work work, int32_t workers) {
  if (cuts_alike(plan, static_cast<int32_t>(work.tiles), work.total, workers)) {
    EXPECT(8 * (workers % work.tiles) <= workers);
    workers -= workers % work.tiles;
  }
  const int64_t share = ceil_div(work.total, workers);
  const int64_t uncut = plan.config.splits_long && !plan.shape.invariant ? 0 : work.longest;
  EXPECT(list.greatest_load() <= share + share / 32 + 2 * (kItemCost + kMergeCost) + uncut);
}

// Lists that were planned to run side by side must both be resident at once.
void check_division(const PlanParams& plan, const Gpu* gpu, const List& shorts, const List& longs,
                    Division division) {
  const Config& config = plan.config;
  EXPECT(division.short_workers > 0 && division.short_workers <= config.short_workers);
  EXPECT(division.long_workers > 0 && division.long_workers <= config.long_workers);
  EXPECT(shorts.busy_workers() <= division.short_workers && longs.busy_workers() <= division.long_workers);
  if (division.short_workers == config.short_workers && division.long_workers == config.long_workers) return;
  EXPECT(config.overlap && gpu != nullptr);
  const int32_t short_ctas = division.short_workers * (plan.shape.kv_heads / config.heads_per_cta);
  EXPECT(division.long_workers + ceil_div(short_ctas, config.overlap.short_ctas_per_sm) <= gpu->sm_count);
  ++reached.divided_sms;
}

void check_valid_batch(const Batch& batch) {
  Memory memory;
  const PlanParams plan = planned(batch, memory);
  const std::vector<Request> requests = batch.expected_requests();
  EXPECT(std::equal(requests.begin(), requests.end(), plan.schedule.requests));
  EXPECT(plan.schedule.header->refused == 0 && plan.schedule.header->tokens == batch.qo_indptr.back());
  for (const Request& request : requests)
    EXPECT(request.kv_len - request.first_key <= batch.shape.max_keys_read());
  const auto [shorts, longs] = safe_lists_of(plan, batch.size());
  const Work short_work = check_coverage(plan, requests, shorts),
             long_work = check_coverage(plan, requests, longs);
  const Division division = divide_sms(plan.shape, plan.config, short_work.total, long_work.total);
  check_division(plan, batch.target.gpu, shorts, longs, division);
  check_short_balance(plan, shorts, short_work, division.short_workers);
  check_long_balance(plan, longs, long_work, division.long_workers);

  auto skips_keys = [](const WorkItem& item) { return item.slot == kNone && item.key_begin > 0; };
  reached.clusters += plan.config.cluster > 1;
  reached.short_cuts += !shorts.merges.empty();
  reached.dear_items += plan.config.item_cost > kItemCost && !shorts.merges.empty();
  reached.long_cuts += !longs.merges.empty();
  reached.whole_long_tiles += !longs.items.empty() && longs.merges.empty();
  reached.short_windows += plan.config.cluster == 0 && std::ranges::any_of(shorts.items, skips_keys);
  reached.long_windows += std::ranges::any_of(longs.items, skips_keys);
  reached.long_invariant_tiles += plan.shape.invariant && long_work.longest > 100;
  reached.cut_invariant_tiles += plan.shape.invariant && !longs.merges.empty();
  reached.fp8_products += plan.config.fp8_products && !longs.items.empty();
}

// Bad lengths cost only their own requests.
void check_bad_lengths(Batch batch) {
  for (int64_t& kv_len : batch.kv_lens) {
    if (!one_in(4)) continue;
    kv_len =
        one_of<int64_t>({-1, batch.shape.max_kv_len + 1, INT64_MAX, INT64_MIN, kv_len + (int64_t{1} << 32)});
  }
  Memory memory;
  const PlanParams plan = planned(batch, memory);
  const std::vector<Request> requests = batch.expected_requests();
  EXPECT(std::equal(requests.begin(), requests.end(), plan.schedule.requests));
  const auto [shorts, longs] = safe_lists_of(plan, batch.size());
  check_coverage(plan, requests, shorts);
  check_coverage(plan, requests, longs);
}

void check_malformed_batch(Batch batch) {
  spoil(batch.kv_lens, batch.shape.max_kv_len);
  spoil(batch.qo_indptr, batch.shape.max_tokens);
  Memory memory;
  safe_lists_of(planned(batch, memory), batch.size());
}

void check_batch(const Batch& batch) {
  check_valid_batch(batch);
  check_bad_lengths(batch);
  check_malformed_batch(batch);
}

void check_random_batch() {
  const int32_t kv_heads = one_of({1, 2, 3, 8, 32, 400}), group = one_of({1, 2, 4, 7, 8, 16, 24, 71, 130});
  check_batch(random_batch(random_shape(kv_heads, kv_heads > 8 ? 1 : group), 500000));
  if (one_in(2)) check_batch(random_batch(random_latent_shape(), 50000));
}

// The commonest prefill, at sizes that the random batches leave out.
void check_prompt(const Gpu& gpu, int32_t tokens, int32_t window_left) {
  check_valid_batch(
      {.shape = {32, 8, 128, 128, DType::kBFloat16, true, 1, tokens, tokens, tokens, window_left},
       .target = {&gpu},
       .kv_lens = {tokens},
       .qo_indptr = {0, tokens}});
}

// Batch invariance leaves no worker more than a segment above its share, if the states have room.
void check_invariant_decodes(const Gpu& gpu, const std::vector<int64_t>& kv_lens) {
  const auto size = static_cast<int32_t>(kv_lens.size());
  Batch batch{.shape = {32, 8, 128, 128, DType::kBFloat16, true, size, size, 1, kMaxKvLen},
              .target = {&gpu},
              .kv_lens = kv_lens};
  batch.shape.invariant = true;
  for (int32_t index = 1; index <= size; ++index) batch.qo_indptr.push_back(index);
  check_valid_batch(batch);
  Memory memory;
  const PlanParams plan = planned(batch, memory);
  const List list = lists_of(plan).second;
  const int64_t share =
      ceil_div(check_coverage(plan, batch.expected_requests(), list).total, plan.config.long_workers);
  EXPECT(list.greatest_load() <= share + list.cost(plan.config.segment_keys) + kMergeCost);
}

}  // namespace

int main(int, char** arguments) {
  for_each_seed(arguments[1], check_random_batch);
  EXPECT(reached.clusters > 0 && reached.short_cuts > 0 && reached.long_cuts > 0);
  EXPECT(reached.whole_long_tiles > 0 && reached.divided_sms > 0 && reached.dear_items > 0);
  EXPECT(reached.short_windows > 0 && reached.long_windows > 0);
  EXPECT(reached.long_invariant_tiles > 0 && reached.cut_invariant_tiles > 0 && reached.fp8_products > 0);
  for (const Gpu& gpu : kGpus) {
    for (int32_t tokens : {4096, 32768}) check_prompt(gpu, tokens, kNoWindow);
    check_prompt(gpu, 32768, 4095);
    check_invariant_decodes(gpu, {32768});
    check_invariant_decodes(gpu, {100, 131000, 5000, 0, 40000});
  }
}
