// Sizes that callers work out without a GPU suffice on every GPU, at any bounds. Takes the number of layouts.
#include "kernels/attention/params.h"
#include "tests/native/random_batches.h"

using namespace kernrt;
using namespace kernrt::attention;
using namespace kernrt::attention::test;

namespace {

int32_t bound_up_to(int32_t most) {
  return static_cast<int32_t>(
      one_of<int64_t>({0, lesser(1, most), most, length_up_to(most), length_up_to(most)}));
}

// Within the limits that ffi/ops/attention_spec.cc enforces.
Layout random_layout() {
  constexpr int32_t kMaxHeads = 4096;
  const int32_t kv_heads = greater(1, bound_up_to(kMaxHeads));
  Layout layout{random_shape(kv_heads, greater(1, bound_up_to(kMaxHeads / kv_heads)))};
  Shape& shape = layout.shape;
  shape.batch = bound_up_to(kMaxBatch);
  shape.max_tokens = bound_up_to(kMaxRows / shape.qo_heads);
  shape.max_qo_len = bound_up_to(shape.max_tokens);
  shape.max_kv_len = bound_up_to(kMaxKvLen);
  shape.sparse = one_in(3);
  if (shape.sparse) {
    layout.sparsity = {greater(1, bound_up_to(kMaxKvLen)), greater(1, bound_up_to(kMaxKvLen)),
                       bound_up_to(kMaxBatch), bound_up_to(INT32_MAX)};
  } else if (!shape.invariant && one_in(2)) {
    layout.sharing = {greater(1, bound_up_to(kMaxLevels)), bound_up_to(kMaxBatch)};
  }
  return layout;
}

// Arrays must be aligned and follow one another. The memory begins at null, so addresses are offsets.
struct Cursor {
  int64_t offset;

  template <class T>
  void pass(const T* array, int64_t count, int64_t alignment = alignof(T)) {
    const auto begin = reinterpret_cast<intptr_t>(array);
    EXPECT(count >= 0 && begin >= offset && begin % alignment == 0);
    offset = begin + count * static_cast<int64_t>(sizeof(T));
  }
};

void check_workspace(const Layout& layout, const Target& target) {
  Cursor cursor{0};
  intptr_t first_groups = 0;
  for (int32_t part = 0; part <= layout.last_part(); ++part) {
    const Shape shape = layout.shape_of(part);
    const Config config = target.config_of(shape);
    const Schedule schedule = layout.schedule_of(part, nullptr, config);
    EXPECT(reinterpret_cast<intptr_t>(schedule.header) == part * layout.part_bytes());
    cursor.pass(schedule.header, 1);
    cursor.pass(schedule.short_items, int64_t{config.short_workers} + shape.batch);
    cursor.pass(schedule.short_merges, config.short_workers);
    cursor.pass(schedule.long_items, int64_t{config.long_workers} + schedule.long_capacity);
    cursor.pass(schedule.long_merges, config.long_workers);
    cursor.pass(schedule.short_spans, shape.batch);
    cursor.pass(schedule.long_spans, schedule.long_capacity);
    cursor.pass(schedule.takers, config.long_workers + 1);
    cursor.pass(schedule.requests, shape.batch);
    cursor.pass(schedule.first_tasks, shape.batch);
    EXPECT(cursor.offset <= (part + 1) * layout.part_bytes());

    // share_prefixes finds each level's requests by this stride.
    const auto groups = reinterpret_cast<intptr_t>(schedule.requests);
    if (part == 0) first_groups = groups;
    EXPECT(part == layout.last_part() || groups == first_groups + part * layout.part_bytes());
  }
  const Notes notes = layout.notes_of(nullptr);
  cursor.pass(notes.requests, layout.shape.batch);
  cursor.pass(notes.views, layout.shape.max_tokens);
  cursor.pass(notes.counts, layout.shape.batch);
  cursor.pass(notes.blocks, layout.sparsity.max_blocks);
  EXPECT(cursor.offset <= layout.bytes());
}

void check_scratch(const Shape& shape, const Target& target) {
  const Config config = target.config_of(shape);
  const Scratch scratch(nullptr, shape, config);
  const Config largest =
      mla::is_latent(shape) ? mla::choose_largest(shape) : choose_largest(shape, target.overrides);
  EXPECT(scratch.bytes <= Scratch(nullptr, shape, largest).bytes);
  Cursor cursor{0};
  auto pass_partials = [&](const Partials& partials, bool merges, int64_t workers) {
    const int64_t rows = merges ? 2 * (workers - 1) * partials.heads * partials.rows : 0;
    EXPECT(rows <= INT32_MAX && partials.width >= shape.head_dim_v);
    cursor.pass(partials.values, rows * partials.width, 16);
    cursor.pass(partials.lse, rows);
  };
  pass_partials(scratch.short_partials, merges_short(shape, config), config.short_workers);
  pass_partials(scratch.long_partials, merges_long(shape, config) && !shape.invariant, config.long_workers);
  const SegmentStates& states = scratch.states;
  EXPECT(states.width >= shape.head_dim_v);
  cursor.pass(states.sums, int64_t{states.rows.end} * states.width, 16);
  cursor.pass(states.totals, states.rows.end);
  const int64_t staged_tokens = shape.stages_queries() ? shape.max_tokens : 0;
  cursor.pass(scratch.queries, staged_tokens * shape.qo_heads * shape.head_dim, 16);
  EXPECT(cursor.offset <= scratch.bytes);
}

void check_random_layout() {
  const Layout layout = one_in(8) ? Layout{random_batch(random_latent_shape(), 5000).shape} : random_layout();
  const Overrides overrides = random_target().overrides;
  auto check_on = [&](const Gpu* gpu) {
    const Target target{gpu, overrides};
    check_workspace(layout, target);
    for (int32_t part : {0, layout.last_part()}) check_scratch(layout.shape_of(part), target);
  };
  check_on(nullptr);
  for (const Gpu& gpu : kGpus) check_on(&gpu);
}

}  // namespace

int main(int, char** arguments) { for_each_seed(arguments[1], check_random_layout); }
