// Properties of plans with shared prefixes or a sparse pattern. Takes the number of seeds.
#include "tests/native/derived_plans.h"
#include "tests/native/schedule_checks.h"

using namespace kernrt;
using namespace kernrt::attention;
using namespace kernrt::attention::test;

namespace {

// How often each path was taken, so that no check is left with nothing to check.
struct {
  int shared_groups, deeper_groups, windowed_groups, windowed_rows, partial_blocks;
  int hostile_groups, hostile_rows, refused_rows, gaps;
} reached;

// What a kernel is given to find a part's keys.
RunParams reader_of(const Input& input, const DerivedPlan& plan, int32_t part) {
  const bool has_views = part < input.sharing.levels || input.batch.shape.sparse;
  return {.shape = plan.parts[part].shape,
          .views = has_views ? plan.notes.views : nullptr,
          .blocks = plan.notes.blocks,
          .block_keys = Divisor(greater(1, input.sparsity.block_keys))};
}

// Returns each token's request, or null. No token may have two.
std::vector<const Request*> check_noted_requests(const Batch& batch, const Notes& notes) {
  std::vector<const Request*> owners(batch.shape.max_tokens);
  int32_t end = 0;
  for (int32_t index = 0; index < batch.size(); ++index) {
    const Request& request = notes.requests[index];
    EXPECT(request.index == index && request.q_begin >= end && request.q_len >= 0);
    end = request.q_begin + request.q_len;
    EXPECT(end <= batch.shape.max_tokens);
    if (request.q_len == 0 || request.kv_len == kNone) continue;
    EXPECT(request.q_begin == batch.qo_indptr[index] && end == batch.qo_indptr[index + 1]);
    EXPECT(request.kv_len == batch.kv_lens[index] && request.kv_len <= batch.shape.max_kv_len);
    std::fill_n(owners.begin() + request.q_begin, request.q_len, &request);
  }
  return owners;
}

// The memory was dirty, so a view that passes was written.
void check_views(const RunParams& reader, const Request& request, const std::vector<const Request*>& owners) {
  for (int32_t token = 0; token < request.q_len; ++token) {
    const TokenView view = reader.view_of(request, token);
    const Request* owner = owners[request.q_begin + token];
    if (owner == nullptr) {
      EXPECT(!reader.shape.sparse && view.keys.begin == 0 && view.keys.end == 0 && view.kv_len == 0);
      ++reached.gaps;
      continue;
    }
    EXPECT(view.kv_len == owner->kv_len && request.kv_len <= owner->kv_len);
    EXPECT(view.position == owner->kv_len - (owner->q_begin + owner->q_len - request.q_begin - token));
    EXPECT(view.keys.begin >= 0 && view.keys.begin <= view.keys.end && view.keys.end <= view.kv_len);
    EXPECT(view.first_block == reader.view_of(request, 0).first_block);
    EXPECT(!reader.shape.sparse || (owner->index == request.index && view.keys.end <= request.kv_len));
  }
}

// Every key below the request's kv_len has a block, and a position within the whole request.
void check_blocks(const Input& input, const RunParams& reader, const Request& request) {
  const TokenView view = reader.view_of(request, 0);
  const int64_t size = input.sparsity.block_keys, blocks = ceil_div<int64_t>(request.kv_len, size);
  EXPECT(view.first_block >= 0 && view.first_block + blocks <= std::ssize(input.block_indices));
  int32_t previous = -1;
  for (int64_t block = 0; block < blocks; ++block) {
    EXPECT(reader.blocks[view.first_block + block] == input.block_indices[view.first_block + block]);
    const auto last_key = static_cast<int32_t>(lesser<int64_t>((block + 1) * size, request.kv_len) - 1);
    EXPECT(reader.position_of(static_cast<int32_t>(block * size), view.first_block) > previous);
    previous = reader.position_of(last_key, view.first_block);
    EXPECT(previous >= 0 && previous < view.kv_len);
  }
}

// Whatever the input was, the kernels stay within their arrays.
void check_safety(const Input& input, const DerivedPlan& plan) {
  const auto owners = check_noted_requests(input.batch, plan.notes);
  for (int32_t part = 0; part < std::ssize(plan.parts); ++part) {
    const PlanParams& params = plan.parts[part];
    const RunParams reader = reader_of(input, plan, part);
    const std::span requests(params.schedule.requests, params.batch);
    const auto [shorts, longs] = safe_lists_of(params, input.batch.size());
    for (const List* list : {&shorts, &longs}) {
      for (const WorkItem& item : list->items)
        EXPECT(std::find(requests.begin(), requests.end(), item.request) != requests.end());
    }
    for (const Request& request : requests) {
      if (request.q_len == 0 || request.kv_len == kNone) continue;
      EXPECT(request.index >= 0 && request.index < input.batch.size());
      const Request& whole = plan.notes.requests[request.index];
      EXPECT(request.kv_len == 0 ||
             (request.kv_len <= whole.kv_len && request.packed_begin == whole.packed_begin));
      check_views(reader, request, owners);
      if (params.shape.sparse) check_blocks(input, reader, request);
    }
  }
}

// Ranges of positions in a whole request, which may be too many to list one by one.
struct Positions {
  std::vector<std::pair<int64_t, int64_t>> ranges;

  void add(int64_t begin, int64_t end) {
    if (begin < end) ranges.emplace_back(begin, end);
  }

  // Joins neighbours, so that equal sets compare equal. None may have been added twice.
  void join() {
    std::sort(ranges.begin(), ranges.end());
    size_t count = 0;
    for (const auto& [begin, end] : ranges) {
      EXPECT(count == 0 || ranges[count - 1].second <= begin);
      if (count == 0 || ranges[count - 1].second < begin) ranges[count++].first = begin;
      ranges[count - 1].second = end;
    }
    ranges.resize(count);
  }
};

// For each token, from the input alone.
std::vector<Positions> expected_positions(const Input& input) {
  const Batch& batch = input.batch;
  std::vector<Positions> tokens;
  int64_t row = -1;
  for (int32_t index = 0; index < batch.size(); ++index) {
    for (int64_t token = 0; token < batch.q_len(index); ++token) {
      const int64_t position = batch.kv_lens[index] - batch.q_len(index) + token;
      const int64_t begin = greater<int64_t>(0, position - batch.shape.window_left),
                    end = batch.shape.causal ? position + 1 : batch.kv_lens[index];
      Positions& positions = tokens.emplace_back();
      if (!batch.shape.sparse) {
        positions.add(begin, end);
        continue;
      }
      row += token % input.sparsity.block_tokens == 0;
      for (int64_t at = input.block_indptr[row]; at < input.block_indptr[row + 1]; ++at) {
        const int64_t first = input.block_indices[at] * input.sparsity.block_keys;
        positions.add(greater(begin, first), lesser(end, first + input.sparsity.block_keys));
      }
      positions.join();
    }
  }
  return tokens;
}

// Adds what a kernel would read for an item to each of its (token, query head).
void add_positions(const RunParams& reader, const WorkItem& item, int32_t kv_head, int32_t tile,
                   std::vector<Positions>& seen) {
  const int32_t group = reader.shape.group(), size = reader.block_keys.value();
  for (int32_t row = item.row_begin; row < item.row_begin + tile_rows(item, group, tile); ++row) {
    const TokenView view = reader.view_of(item.request, row / group);
    const KeyRange keys = RunParams::keys_within(item, view);
    Positions& positions =
        seen[(item.request.q_begin + row / group) * reader.shape.qo_heads + kv_head * group + row % group];
    for (int32_t key = greater(keys.begin, item.key_begin), count; key < keys.end; key += count) {
      count = reader.shape.sparse ? lesser(keys.end - key, size - key % size) : keys.end - key;
      const int64_t position = reader.position_of(key, view.first_block);
      positions.add(position, position + count);
    }
  }
}

// Each (token, head, key) that should be seen is, exactly once in all parts together, and no other.
void check_keys(const Input& input, const DerivedPlan& plan) {
  const Shape& shape = input.batch.shape;
  const std::vector<Positions> expected = expected_positions(input);
  std::vector<Positions> seen(expected.size() * shape.qo_heads);
  for (int32_t part = 0; part < std::ssize(plan.parts); ++part) {
    const PlanParams& params = plan.parts[part];
    const std::span requests(params.schedule.requests, params.batch);
    // The parts' outputs are merged, so each part must write every token, if only with no keys.
    int32_t end = 0;
    for (const Request& request : requests) {
      EXPECT(request.q_begin == end && request.kv_len != kNone);
      end += request.q_len;
    }
    EXPECT(end == std::ssize(expected) && params.schedule.header->tokens == end);

    const RunParams reader = reader_of(input, plan, part);
    const auto [shorts, longs] = lists_of(params);
    check_coverage(params, requests, shorts);
    check_coverage(params, requests, longs);
    for (const WorkItem& item : longs.items) add_positions(reader, item, item.head, longs.tile, seen);
    for (const WorkItem& item : shorts.items) {
      for (int32_t head = 0; head < shape.kv_heads; ++head)
        add_positions(reader, item, head, shorts.tile, seen);
    }
  }
  for (size_t row = 0; row < seen.size(); ++row) {
    seen[row].join();
    EXPECT(seen[row].ranges == expected[row / shape.qo_heads].ranges);
  }
}

// A group reads only its prefix, through a member that must still have those pages.
void check_groups(const Input& input, const DerivedPlan& plan) {
  const Batch& batch = input.batch;
  for (int32_t level = 0; level < input.sharing.levels; ++level) {
    for (int32_t group = 0; group < input.groups; ++group) {
      const Request& request = plan.parts[level].schedule.requests[group];
      const int64_t first = input.first_member(level, group), last = input.first_member(level, group + 1);
      EXPECT(request.q_begin == batch.qo_indptr[first] &&
             request.q_begin + request.q_len == batch.qo_indptr[last]);
      int64_t shareable = request.q_len > 0 ? input.prefix_lens[level * input.groups + group] : 0;
      for (int32_t index = first; index < last; ++index) {
        if (batch.q_len(index) > 0)
          shareable = clamped<int64_t>(batch.kv_lens[index] - batch.q_len(index), 0, shareable);
      }
      // Only earlier levels can keep a group from sharing.
      EXPECT(request.kv_len == shareable || (level > 0 && request.kv_len == 0));
      if (request.first_key == request.kv_len) continue;
      const Request& member = plan.notes.requests[request.index];
      EXPECT(request.index >= first && request.index < last && member.q_len > 0);
      EXPECT(request.first_key >= member.first_key);
      reached.shared_groups += last - first > 1;
      reached.deeper_groups += level > 0 && request.first_key > member.first_key;
      reached.windowed_groups += member.first_key > 0;
    }
  }
}

// A row's keys are only those that one of its tokens may see.
void check_block_rows(const Input& input, const DerivedPlan& plan) {
  for (const Request& request : std::span(plan.parts[0].schedule.requests, input.rows())) {
    if (request.q_len == 0) continue;
    EXPECT(request.first_key == plan.notes.views[request.q_begin].keys.begin);
    EXPECT(request.kv_len == plan.notes.views[request.q_begin + request.q_len - 1].keys.end);
    reached.windowed_rows += request.first_key > 0 && request.first_key < request.kv_len;
    reached.partial_blocks += request.kv_len % input.sparsity.block_keys != 0;
  }
}

void check_valid_input(const Input& input) {
  const DerivedPlan plan(input);
  const std::vector<Request> requests = input.batch.expected_requests();
  EXPECT(std::equal(requests.begin(), requests.end(), plan.notes.requests));
  check_safety(input, plan);
  check_keys(input, plan);
  input.batch.shape.sparse ? check_block_rows(input, plan) : check_groups(input, plan);
}

bool is_sound_row(const Input& input, int32_t row, int64_t kv_len) {
  const int64_t begin = input.block_indptr[row], end = input.block_indptr[row + 1];
  if (begin < 0 || end < begin || end > std::ssize(input.block_indices)) return false;
  for (int64_t at = begin, least = 0; at < end; least = input.block_indices[at++] + 1) {
    const int64_t column = input.block_indices[at];
    if (column < least || column >= ceil_div(kv_len, input.sparsity.block_keys)) return false;
  }
  return true;
}

// With a sound qo_indptr, just the rows that are bad or missing are refused.
void check_refusals(const Input& input, const DerivedPlan& plan) {
  const Request* rows = plan.parts[0].schedule.requests;
  const int32_t height = input.sparsity.block_tokens;
  int32_t row = 0;
  for (const Request& whole : input.batch.expected_requests()) {
    for (int32_t token = 0; token < whole.q_len; token += height, ++row) {
      EXPECT(rows[row].q_begin == whole.q_begin + token);
      if (row == input.rows()) {
        EXPECT(rows[row].kv_len == kNone &&
               rows[row].q_begin + rows[row].q_len == input.batch.qo_indptr.back());
        return;
      }
      EXPECT(rows[row].q_len == lesser(height, whole.q_len - token));
      EXPECT((rows[row].kv_len != kNone) ==
             (whole.kv_len != kNone && is_sound_row(input, row, whole.kv_len)));
    }
  }
}

// Not every array at once, or the first to be read would hide the others.
void check_hostile_input(Input input) {
  const Shape& shape = input.batch.shape;
  if (one_in(4)) spoil(input.batch.kv_lens, shape.max_kv_len);
  const bool sound_tokens = one_in(2);
  if (!sound_tokens) spoil(input.batch.qo_indptr, shape.max_tokens);
  if (shape.sparse) {
    if (one_in(4)) input.block_indptr.resize(1 + length_up_to(input.rows()));
    if (one_in(8)) input.block_indices.resize(length_up_to(std::ssize(input.block_indices)));
    if (one_in(2)) spoil(input.block_indptr, std::ssize(input.block_indices));
    if (one_in(2)) spoil(input.block_indices, shape.max_kv_len / input.sparsity.block_keys);
  } else {
    if (one_in(2)) spoil(input.prefix_indptr, input.batch.size());
    if (one_in(2)) spoil(input.prefix_lens, shape.max_kv_len);
  }
  const DerivedPlan plan(input);
  check_safety(input, plan);
  if (shape.sparse && sound_tokens) check_refusals(input, plan);
  for (const Request& request : std::span(plan.parts[0].schedule.requests, plan.parts[0].batch)) {
    (shape.sparse ? reached.hostile_rows : reached.hostile_groups) += request.kv_len > 0;
    reached.refused_rows += request.kv_len == kNone;
  }
}

void check_random_inputs() {
  for (const Input& input : {random_prefixes(), random_pattern()}) {
    check_valid_input(input);
    for (int round = 0; round < 2; ++round) check_hostile_input(input);
  }
}

}  // namespace

int main(int, char** arguments) {
  for_each_seed(arguments[1], check_random_inputs);
  EXPECT(reached.shared_groups > 0 && reached.deeper_groups > 0 && reached.windowed_groups > 0);
  EXPECT(reached.windowed_rows > 0 && reached.partial_blocks > 0);
  EXPECT(reached.hostile_groups > 0 && reached.hostile_rows > 0 && reached.refused_rows > 0 &&
         reached.gaps > 0);
}
