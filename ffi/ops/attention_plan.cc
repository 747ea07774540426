#include "ffi/ops/attention_plan.h"

#include "kernels/attention/planner.h"

namespace kernrt::ffi {
namespace {

using namespace attention;

void check_lengths(const Shape& shape, int32_t batch, IndexArray kv_lens, IndexArray qo_indptr) {
  for (int32_t index = 0; index < batch; ++index) {
    require(kv_lens[index] >= 0 && kv_lens[index] <= shape.max_kv_len, "kv_lens[", index, "] is ",
            kv_lens[index], ", expected 0 to max_kv_len = ", shape.max_kv_len);
  }
  if (!qo_indptr) return;
  require(qo_indptr[0] == 0, "qo_indptr[0] is ", qo_indptr[0], ", expected 0");
  for (int32_t index = 1; index <= batch; ++index) {
    const int64_t begin = qo_indptr[index - 1], end = qo_indptr[index];
    require(end >= begin && end <= shape.max_tokens, "qo_indptr[", index, "] is ", end, ", expected ", begin,
            " to max_tokens = ", shape.max_tokens);
    require(end - begin <= shape.max_qo_len, "qo_indptr gives request ", index - 1, " ", end - begin,
            " queries, expected at most max_qo_len = ", shape.max_qo_len);
  }
}

PlanParams given_requests(const Shape& shape, const PlanInputs& inputs, Call& call) {
  const Tensor &kv_lens = inputs.kv_lens, &qo_indptr = inputs.qo_indptr;
  if (!kv_lens) return {.shape = shape, .batch = 1};
  kv_lens.expect_ndim(1, "[batch]");
  require(kv_lens.size(0) <= shape.batch, "kv_lens has ", kv_lens.size(0),
          " requests, expected at most the plan's ", shape.batch);
  const auto batch = static_cast<int32_t>(kv_lens.size(0));
  if (qo_indptr) {
    qo_indptr.expect_shape({batch + 1}, "[batch + 1]");
  } else {
    require(batch <= shape.max_tokens, "max_tokens is ", shape.max_tokens,
            ", expected at least one for each of ", batch, " requests");
    require(batch == 0 || shape.max_qo_len > 0, "max_qo_len is 0, expected at least 1 without qo_indptr");
  }
  const PlanParams params{.shape = shape,

                          .batch = batch,
                          .kv_lens = kv_lens.indices(),
                          .qo_indptr = qo_indptr.indices()};
  if (call.checks_values()) {
    check_lengths(shape, batch, call.indices_on_host(kv_lens), call.indices_on_host(qo_indptr));
  }
  return params;
}

// The same, for the host to read.
PlanParams on_host(PlanParams given, const PlanInputs& inputs, Call& call) {
  given.kv_lens = call.indices_on_host(inputs.kv_lens);
  given.qo_indptr = call.indices_on_host(inputs.qo_indptr);
  return given;
}

void expect_pair(const Tensor& first, const Tensor& second, const char* names, bool wanted) {
  require(bool{first} == bool{second}, names, " go together, and only ", (first ? first : second).name(),
          " is given");
  require(bool{first} == wanted, names,
          wanted ? " are missing, and the plan was made for them"
                 : " are given, and the plan was made without them");
}

void check_prefixes(const PrefixParams& params) {
  const int32_t batch = params.given.batch;
  for (int32_t level = 0; level < params.levels; ++level) {
    require(params.first_member(level, 0) == 0, "prefix_indptr begins level ", level, " with ",
            params.first_member(level, 0), ", expected 0");
    for (int32_t group = 0; group < params.groups; ++group) {
      const int64_t first = params.first_member(level, group), end = params.first_member(level, group + 1);
      require(end >= first && end <= batch, "prefix_indptr ends group ", group, " of level ", level, " at ",
              end, ", expected ", first, " to ", batch);
      const int64_t length = params.length(level, group);
      require(length >= 0, "prefix_lens holds ", length, " for group ", group, " of level ", level,
              ", expected 0 or more");
      for (int64_t member = first; member < end; ++member) {
        require(length <= params.given.kv_lens[member], "prefix_lens holds ", length, " for group ", group,
                " of level ", level, ", expected at most kv_lens[", member,
                "] = ", params.given.kv_lens[member]);
      }
    }
    require(params.first_member(level, params.groups) == batch, "prefix_indptr ends level ", level, " with ",
            params.first_member(level, params.groups), ", expected the batch size, ", batch);
  }
}

void check_pattern(const SparseParams& params) {
  int64_t row = 0;
  for (int32_t index = 0; index < params.given.batch; ++index) {
    const Request request = read_request(params.given, index).request;
    const int64_t end_row = row + ceil_div<int64_t>(request.q_len, params.block_tokens),
                  columns = ceil_div<int64_t>(request.kv_len, params.block_keys);
    require(end_row <= params.rows, "block_indptr has ", params.rows, " rows, expected at least ", end_row,
            " by request ", index);
    for (; row < end_row; ++row) {
      const int64_t begin = params.indptr[row], end = params.indptr[row + 1];
      require(begin >= 0 && end >= begin && end <= params.blocks, "block_indptr gives row ", row, " entries ",
              begin, " to ", end, ", expected a range within the ", params.blocks, " of block_indices");
      for (int64_t at = begin; at < end; ++at) {
        const int64_t least = at == begin ? 0 : params.indices[at - 1] + 1;
        require(params.indices[at] >= least && params.indices[at] < columns, "block_indices[", at, "] is ",
                params.indices[at], ", expected ascending columns below ", columns, " for request ", index);
      }
    }
  }
}

Request* requests_of(const AttentionSpec& spec, int32_t part, void* workspace, const Call& call) {
  return spec.schedule_of(part, workspace, spec.config_of(spec.shape_of(part), call)).requests;
}

// Returns the groups in a level.
int32_t derive_groups(const AttentionSpec& spec, const PlanParams& given, const PlanInputs& inputs,
                      void* workspace, Call& call) {
  const Tensor &indptr = inputs.prefix_indptr, &lens = inputs.prefix_lens;
  const auto [levels, max_groups] = spec.sharing;
  const bool flat = lens.ndim() == 1 && levels == 1;
  if (!flat) lens.expect_shape({levels, kAnySize}, "[groups] or, with the plan's levels, [levels, groups]");
  const int64_t groups = lens.size(-1);
  require(groups <= max_groups, "prefix_lens has ", groups, " groups, expected at most the plan's ",
          max_groups);
  flat ? indptr.expect_shape({groups + 1}, "[groups + 1]")
       : indptr.expect_shape({levels, groups + 1}, "[levels, groups + 1]");
  const PrefixParams params{.given = given,
                            .notes = spec.notes_of(workspace),
                            .levels = levels,
                            .groups = static_cast<int32_t>(groups),
                            .max_group_tokens = spec.shape_of(0).max_qo_len,
                            .indptr = indptr.indices(),
                            .lengths = lens.indices(),
                            .indptr_level_stride = flat ? 0 : indptr.stride(0),
                            .lengths_level_stride = flat ? 0 : lens.stride(0),
                            .first_groups = requests_of(spec, 0, workspace, call),
                            .own_requests = requests_of(spec, spec.last_part(), workspace, call),
                            .part_bytes = spec.part_bytes()};
  if (call.checks_values()) {
    PrefixParams copy = params;
    copy.given = on_host(given, inputs, call);
    copy.indptr = call.indices_on_host(indptr);
    copy.lengths = call.indices_on_host(lens);
    check_prefixes(copy);
  }
  call.launch(params);
  return params.groups;
}

// Returns the number of requests that it makes.
int32_t derive_block_rows(const AttentionSpec& spec, const PlanParams& given, const PlanInputs& inputs,
                          void* workspace, Call& call) {
  const auto& [indptr, indices] = inputs.blocks;
  const Sparsity& sparsity = spec.sparsity;
  const int32_t rows = inputs.blocks.checked_rows();
  require(rows <= sparsity.max_rows, "block_indptr has ", rows, " rows, expected at most the plan's ",
          sparsity.max_rows);
  require(indices.size(0) <= sparsity.max_blocks, "block_indices has ", indices.size(0),
          " entries, expected at most the plan's ", sparsity.max_blocks);
  const SparseParams params{.given = given,
                            .notes = spec.notes_of(workspace),
                            .block_tokens = sparsity.block_tokens,
                            .block_keys = sparsity.block_keys,
                            .rows = rows,
                            .blocks = static_cast<int32_t>(indices.size(0)),
                            .indptr = indptr.indices(),
                            .indices = indices.indices(),
                            .row_requests = requests_of(spec, 0, workspace, call)};
  if (call.checks_values()) {
    SparseParams copy = params;
    copy.given = on_host(given, inputs, call);
    copy.indptr = call.indices_on_host(indptr);
    copy.indices = call.indices_on_host(indices);
    check_pattern(copy);
  }
  call.launch(params);
  return rows + 1;
}

}  // namespace

void BlockPattern::declare(Declaration& op) const {
  op.input("block_indptr", indptr,
           "int32 or int64 [rows + 1]: the entries of block_indices for each row of blocks, request after "
           "request")
      .optional();
  op.input("block_indices", indices,
           "int32 or int64 [entries]: the columns of blocks that a row sees, ascending")
      .optional();
}

int32_t BlockPattern::checked_rows() const {
  expect_pair(indptr, indices, "block_indptr and block_indices", true);
  require(indptr.ndim() == 1 && indptr.size(0) > 0, "block_indptr has shape ", indptr.shape(),
          ", expected [rows + 1]");
  indices.expect_ndim(1, "[entries]");
  return bounded("the number of rows in block_indptr", indptr.size(0) - 1, 0, kMaxBatch);
}

void PlanInputs::declare_lengths(Declaration& op) const {
  op.input("kv_lens", kv_lens, "int32 or int64 [batch]: each request's keys, the new ones included");
  op.input("qo_indptr", qo_indptr, "int32 or int64 [batch + 1]: rows of q; without it, one each").optional();
}

void PlanInputs::declare_options(Declaration& op) const {
  op.input("prefix_indptr", prefix_indptr,
           "int32 or int64 [groups + 1] or [levels, groups + 1]: the requests of each group")
      .optional();
  op.input("prefix_lens", prefix_lens,
           "int32 or int64 [groups] or [levels, groups]: the leading keys that a group shares")
      .optional();
  blocks.declare(op);
}

void launch_planner(const AttentionSpec& spec, const PlanInputs& inputs, void* workspace, Call& call) {
  PlanParams params = given_requests(spec.shape, inputs, call);
  expect_pair(inputs.prefix_indptr, inputs.prefix_lens, "prefix_indptr and prefix_lens",
              spec.sharing.levels > 0);
  expect_pair(inputs.blocks.indptr, inputs.blocks.indices, "block_indptr and block_indices",
              spec.shape.sparse);
  const int32_t groups = inputs.prefix_lens ? derive_groups(spec, params, inputs, workspace, call) : 0;
  const int32_t requests =
      spec.shape.sparse ? derive_block_rows(spec, params, inputs, workspace, call) : params.batch;
  if (call.is_dry_run()) return;
  params.derived = spec.is_derived();
  for (int32_t part = 0; part <= spec.last_part(); ++part) {
    params.shape = spec.shape_of(part);
    params.config = spec.config_of(params.shape, call);
    params.schedule = spec.schedule_of(part, workspace, params.config);
    params.batch = part == spec.last_part() ? requests : groups;
    call.launch(params);
  }
}

}  // namespace kernrt::ffi
