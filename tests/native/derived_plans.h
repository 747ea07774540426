// Random inputs with shared prefixes or a sparse pattern, and their plans, made as the planning op makes
// them.
#pragma once

#include "kernels/attention/derived.h"
#include "tests/native/planner_harness.h"

namespace kernrt::attention::test {

struct Input {
  Batch batch;
  Sharing sharing;
  Sparsity sparsity;
  int32_t groups = 0;
  std::vector<int64_t> prefix_indptr, prefix_lens;  // level after level
  std::vector<int64_t> block_indptr, block_indices;

  Layout layout() const { return {batch.shape, sharing, sparsity}; }
  int32_t rows() const { return static_cast<int32_t>(block_indptr.size()) - 1; }
  int64_t first_member(int32_t level, int32_t group) const {
    return prefix_indptr[level * (groups + 1) + group];
  }
};

// Few heads, since every row's keys are checked.
inline Batch small_batch() {
  const int32_t kv_heads = one_of({1, 1, 2});
  return random_batch(random_shape(kv_heads, one_of({1, 1, 2, 3, 7})), 600);
}

// Levels need not nest, groups may be empty, and a prefix may reach into its members' queries.
inline Input random_prefixes() {
  Input input{small_batch()};
  const Batch& batch = input.batch;
  input.batch.shape.invariant = false;
  input.groups = static_cast<int32_t>(length_up_to(batch.size()) + (batch.size() > 0));
  input.sharing = {one_in(50) ? kMaxLevels : one_of({1, 1, 2, 3}), input.groups + one_of({0, 0, 5})};
  const bool nests = one_in(2);
  std::vector<int64_t> cuts(input.groups + 1, batch.size());
  cuts[0] = 0;
  for (int32_t level = 0; level < input.sharing.levels; ++level) {
    for (int32_t at = 1; at < input.groups; ++at) {
      if (!nests || (cuts[at] == batch.size() && one_in(2))) cuts[at] = generator() % (batch.size() + 1);
    }
    std::ranges::sort(cuts);
    for (int64_t cut : cuts) input.prefix_indptr.push_back(cut);
    for (int32_t group = 0; group < input.groups; ++group) {
      int64_t most = kMaxKvLen;
      for (int64_t at = cuts[group]; at < cuts[group + 1]; ++at) most = lesser(most, batch.kv_lens[at]);
      const int64_t in_step = most * (level + 1) / (input.sharing.levels + 1);
      input.prefix_lens.push_back(one_of({most, length_up_to(most), in_step, in_step}));
    }
  }
  return input;
}

inline Input random_pattern() {
  Input input{small_batch()};
  input.batch.shape.sparse = true;
  const int32_t block_tokens = one_of({1, 3, 16, 128, 200, kMaxKvLen}),
                block_keys = one_of({1, 5, 16, 64, 1000, 1 << 20, kMaxKvLen - 1, kMaxKvLen});
  const int64_t most_blocks = one_of({2, 8, 8, 80});
  std::vector<int64_t>& indices = input.block_indices;
  indices.resize(one_of({0, 0, 3}), -1);  // no row has these
  input.block_indptr.push_back(std::ssize(indices));
  for (int32_t index = 0; index < input.batch.size(); ++index) {
    const int64_t columns = ceil_div(input.batch.kv_lens[index], block_keys);
    for (int64_t token = 0; token < input.batch.q_len(index); token += block_tokens) {
      // Mostly near the end, where windows and causality cut through blocks.
      const int64_t first = std::ssize(indices), most_gap = one_of<int64_t>({0, 3, columns});
      int64_t column = columns;
      for (int64_t left = length_up_to(most_blocks); left > 0; --left) {
        column -= 1 + length_up_to(most_gap);
        if (column >= 0) indices.push_back(column);
      }
      std::reverse(indices.begin() + first, indices.end());
      input.block_indptr.push_back(std::ssize(indices));
    }
  }
  input.block_indptr.resize(input.block_indptr.size() + one_of({0, 0, 2}), std::ssize(indices));
  input.sparsity = {block_tokens, block_keys, input.rows() + one_of({0, 0, 7}),
                    static_cast<int32_t>(indices.size()) + one_of({0, 0, 7})};
  return input;
}

// In one workspace, where arrays that overlap spoil the result, or with each array alone for the sanitizer.
class DerivedPlan {
 public:
  explicit DerivedPlan(const Input& input) {
    const Layout layout = input.layout();
    const Shape& shape = layout.shape;
    void* workspace = one_in(3) ? memory_.dirty<char>(layout.bytes()) : nullptr;
    notes = workspace ? layout.notes_of(workspace)
                      : Notes{memory_.dirty<Request>(input.batch.size()),
                              memory_.dirty<TokenView>(shape.max_tokens),
                              memory_.dirty<int32_t>(input.batch.size()),
                              memory_.dirty<int32_t>(std::ssize(input.block_indices))};
    for (int32_t part = 0; part <= layout.last_part(); ++part) {
      PlanParams params{.shape = layout.shape_of(part), .derived = true};
      params.config = input.batch.target.config_of(params.shape);
      params.schedule = workspace ? layout.schedule_of(part, workspace, params.config)
                                  : memory_.schedule(params.shape, params.config);
      params.batch = shape.sparse                ? input.rows() + 1
                     : part < layout.last_part() ? input.groups
                                                 : input.batch.size();
      parts.push_back(params);
    }
    shape.sparse ? derive_block_rows(input) : derive_groups(input, workspace != nullptr);
    for (const PlanParams& params : parts) plan(params, team_);
  }

  Notes notes;
  std::vector<PlanParams> parts;

 private:
  void derive_groups(const Input& input, bool in_workspace) {
    const int32_t levels = input.sharing.levels, groups = input.groups;
    const IndexArray indptr = memory_.indices(input.prefix_indptr),
                     lengths = memory_.indices(input.prefix_lens);
    // Separate schedules have no stride between them, so their groups are copied in.
    Request* first = in_workspace ? parts[0].schedule.requests : memory_.dirty<Request>(levels * groups);
    const int64_t stride = in_workspace ? input.layout().part_bytes() : groups * sizeof(Request);
    share_prefixes({.given = memory_.given(input.batch),
                    .notes = notes,
                    .levels = levels,
                    .groups = groups,
                    .max_group_tokens = parts[0].shape.max_qo_len,
                    .indptr = indptr,
                    .lengths = lengths,
                    .indptr_level_stride = (groups + 1) * indptr.stride,
                    .lengths_level_stride = groups * lengths.stride,
                    .first_groups = first,
                    .own_requests = parts.back().schedule.requests,
                    .part_bytes = stride},
                   team_);
    for (int32_t level = 0; level < levels && !in_workspace; ++level)
      std::copy_n(first + level * groups, groups, parts[level].schedule.requests);
  }

  void derive_block_rows(const Input& input) {
    const SparseParams params{.given = memory_.given(input.batch),
                              .notes = notes,
                              .block_tokens = input.sparsity.block_tokens,
                              .block_keys = input.sparsity.block_keys,
                              .rows = input.rows(),
                              .blocks = static_cast<int32_t>(input.block_indices.size()),
                              .indptr = memory_.indices(input.block_indptr),
                              .indices = memory_.indices(input.block_indices),
                              .row_requests = parts[0].schedule.requests};
    note_requests(params.given, notes, params.block_tokens, team_);
    const int32_t lanes = one_of({1, 32});  // the CPU's and the GPU's
    team_.for_each(params.rows + 1, [&](int32_t index) {
      const BlockRow row(params, index);
      bool sound = true;
      team_.for_each(lanes, [&](int32_t lane) { sound &= row.keep_blocks(lane, lanes); });
      team_.for_each(lanes, [&](int32_t lane) { row.write(sound, lane, lanes); });
    });
  }

  Memory memory_;
  AnyOrderTeam team_;
};

}  // namespace kernrt::attention::test
