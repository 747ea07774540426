#include "ffi/ops/attention_run.h"

#include "kernels/merge/params.h"

namespace kernrt::ffi {
namespace {

using namespace attention;

// With shared prefixes, the scratch begins with an output and a log-sum-exp for each part.
struct PartStates {
  int64_t out_bytes = 0, lse_bytes = 0;

  explicit PartStates(const AttentionSpec& spec) {
    if (spec.last_part() == 0) return;
    const Shape& shape = spec.shape;
    const int64_t rows = int64_t{shape.max_tokens} * shape.qo_heads;
    out_bytes = rows * shape.head_dim_v * size_of(shape.dtype);
    lse_bytes = round_up<int64_t>(rows * sizeof(float), 16);
  }

  int64_t stride() const { return out_bytes + lse_bytes; }
};

merge::State state_of(const TokenArray& out, const TokenArray& lse, const Shape& shape) {
  auto rows = [&](const TokenArray& array, int bytes) {
    return Rows{static_cast<char*>(array.data),
                array.token_stride * bytes,
                1,
                {Divisor(shape.qo_heads)},
                {array.head_stride * bytes}};
  };
  return {rows(out, size_of(shape.dtype)), rows(lse, sizeof(float))};
}

void check_table_covers(const PageTable& table, const Request& request, int32_t kv_len) {
  if (table.origin_of(request, kv_len) != PageTable::kTooShort) return;
  const int32_t index = request.index;
  require(table.form != PageTable::Form::kPacked, "k has ", table.extent, " keys, expected at least ",
          int64_t{request.packed_begin} + kv_len, " by kv_lens");
  const bool csr = table.form == PageTable::Form::kCsr;
  require(index < table.requests, csr ? "page_indptr" : "page_table", " has entries for ", table.requests,
          " requests, expected one for request ", index, " of kv_lens");
  const int64_t needed = ceil_div<int64_t>(kv_len, table.page_size.value());
  if (csr) {
    fail(ErrorKind::kValue, "page_indptr gives request ", index, " entries ", table.indptr[index], " to ",
         table.indptr[index + 1], ", expected at least ", needed, " of page_table's ", table.extent,
         " for kv_lens[", index, "] = ", kv_len);
  }
  fail(ErrorKind::kValue, "page_table has ", table.extent, " entries a row, expected at least ", needed,
       " for kv_lens[", index, "] = ", kv_len);
}

// Only the entries that the kernels will use.
void check_pages(const RunParams& params, const Request& request) {
  const PageTable& table = params.table;
  const TokenView view = params.view_of(request, 0);
  const int32_t kv_len = params.shape.sparse ? view.kv_len : request.kv_len;
  check_table_covers(table, request, kv_len);
  if (table.form == PageTable::Form::kPacked) return;
  const int64_t origin = table.origin_of(request, kv_len);
  for (int32_t key = request.first_key; key < request.kv_len;) {
    const int32_t position = params.position_of(key, view.first_block);
    const int64_t id = table.page_id(origin, position);
    require(id >= 0 && id < table.pages, "page_table holds ", id, " as entry ",
            table.page_size.quotient(position), " of request ", request.index, ", expected a page from 0 to ",
            table.pages - 1);
    const int32_t in_page = table.page_size.value() - table.page_size.remainder(position);
    key += lesser(in_page, params.shape.sparse ? params.block_keys.value() - params.block_keys.remainder(key)
                                               : request.kv_len - key);
  }
}

}  // namespace

void select_part(const AttentionSpec& spec, int32_t part, void* workspace, const Call& call,
                 RunParams& params) {
  params.shape = spec.shape_of(part);
  params.config = spec.config_of(params.shape, call);
  params.schedule = spec.schedule_of(part, workspace, params.config);
  const bool has_views = part < spec.last_part() || spec.shape.sparse;
  const Notes notes = has_views ? spec.notes_of(workspace) : Notes{};
  params.views = notes.views;
  params.blocks = notes.blocks;
}

int64_t scratch_bytes(const AttentionSpec& spec) {
  auto bytes_for = [&](int32_t part) {
    const Shape shape = spec.shape_of(part);
    return Scratch(nullptr, shape, spec.largest_config_of(shape)).bytes;
  };
  if (spec.last_part() == 0) return bytes_for(0);
  return (spec.last_part() + 1) * PartStates(spec).stride() +
         greater(bytes_for(0), bytes_for(spec.last_part()));
}

void check_planned_values(const AttentionSpec& spec, RunParams params, const Tensor& plan,
                          const RunInputs& inputs, Call& call) {
  void* workspace = const_cast<void*>(call.on_host(plan));
  params.table.ids = call.indices_on_host(inputs.page_table);
  params.table.indptr = call.indices_on_host(inputs.page_indptr);
  // The last part first, since its requests are the caller's own.
  for (int32_t part = spec.last_part(); part >= 0; --part) {
    select_part(spec, part, workspace, call, params);
    const Schedule& schedule = params.schedule;
    const Header& header = *schedule.header;
    require(header.fingerprint == schedule.fingerprint,
            "plan holds no schedule for this configuration and device; expected one that has been planned");
    require(header.refused == 0, "plan holds ", header.refused, " requests whose lengths break its bounds");
    require(header.tokens <= params.tokens, inputs.q.name(), " has ", params.tokens,
            " tokens, expected at least the ", header.tokens, " that were planned");
    for (int32_t index = 0; index < header.batch; ++index) {
      if (schedule.requests[index].q_len > 0) check_pages(params, schedule.requests[index]);
    }
  }
}

void launch_parts(const AttentionSpec& spec, RunParams& params, void* workspace, void* scratch,
                  const Call& call) {
  if (call.is_dry_run()) return;
  const PartStates states(spec);
  const int32_t parts = spec.last_part() + 1;
  auto launch_part = [&](int32_t part) {
    select_part(spec, part, workspace, call, params);
    params.scratch =
        Scratch(static_cast<char*>(scratch) + parts * states.stride(), params.shape, params.config);
    call.launch(params);
  };
  if (parts == 1) return launch_part(0);

  const Shape& shape = spec.shape;
  const merge::State merged = state_of(params.out, params.lse, shape);
  // The GPU has refused rows that are not aligned.
  const merge::Shape rows{params.tokens * shape.qo_heads, shape.head_dim_v, shape.dtype, call.on_gpu()};
  const void* sinks = params.scoring.sinks;
  merge::State first;
  for (int32_t part = 0; part < parts; ++part) {
    char* state = static_cast<char*>(scratch) + part * states.stride();
    params.out = {state, shape.qo_heads * shape.head_dim_v, shape.head_dim_v};
    params.lse = {state + states.out_bytes, shape.qo_heads, 1};
    params.scoring.sinks = part == spec.last_part() ? sinks : nullptr;  // they count once
    if (part == 0) first = state_of(params.out, params.lse, shape);
    launch_part(part);
  }
  call.launch(merge::StackParams{rows, parts, first, states.stride(), states.stride(), merged});
}

}  // namespace kernrt::ffi
