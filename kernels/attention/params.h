// The arguments of the planner and of the attention kernels.
#pragma once

#include "kernels/attention/layout.h"
#include "kernels/attention/scoring.h"
#include "kernels/attention/segments.h"
#include "kernels/common/divisor.h"
#include "kernels/common/index_array.h"

namespace kernrt::attention {

struct PlanParams {
  Shape shape;
  Config config;
  Schedule schedule;
  int32_t batch;
  // Without kv_lens there is one request, of max_tokens queries and max_kv_len keys.
  IndexArray kv_lens;
  // Without qo_indptr each request has one query.
  IndexArray qo_indptr;
  bool derived;  // the schedule holds its requests already
};

// The next two turn the requests of `given` into those of a plan's parts. They leave its schedule alone.
struct PrefixParams {
  PlanParams given;
  Notes notes;
  int32_t levels, groups, max_group_tokens;
  IndexArray indptr, lengths;
  int64_t indptr_level_stride, lengths_level_stride;
  // Each level's requests lie part_bytes after those of the level before.
  Request *first_groups, *own_requests;
  int64_t part_bytes;

  KERNRT_HD int64_t first_member(int32_t level, int32_t group) const {
    return indptr.at_offset(level * indptr_level_stride + group * indptr.stride);
  }
  KERNRT_HD int64_t length(int32_t level, int32_t group) const {
    return lengths.at_offset(level * lengths_level_stride + group * lengths.stride);
  }
};

struct SparseParams {
  PlanParams given;
  Notes notes;
  int32_t block_tokens, block_keys;
  int32_t rows, blocks;
  IndexArray indptr, indices;
  Request* row_requests;  // rows + 1
};

// q or the output: [tokens, heads, dim], with strides in elements. With a dim of 1, the log-sum-exp.
struct TokenArray {
  void* data;
  int64_t token_stride, head_stride;

  template <class T>
  KERNRT_HD T* at(int32_t token, int32_t head) const {
    return static_cast<T*>(data) +
           (static_cast<uint32_t>(token) * token_stride + static_cast<uint32_t>(head) * head_stride);
  }
};

// Where a key is: its page and its place in it. Packed keys are all on page 0.
struct KeyPlace {
  int32_t page, slot;
};

// In bytes.
struct KvArray {
  const char* data;
  int64_t page_stride, slot_stride, head_stride;
  int32_t row_bytes;

  KERNRT_HD const char* at(KeyPlace place, int32_t head) const {
    // Unsigned factors spare the GPU a third of the multiplications.
    return data + static_cast<uint32_t>(head) * head_stride +
           static_cast<uint32_t>(place.page) * page_stride + static_cast<uint32_t>(place.slot) * slot_stride;
  }
};

struct PageTable {
  enum class Form : int32_t { kPacked, kRows, kCsr };

  Form form;
  IndexArray ids, indptr;
  int64_t row_stride;
  int64_t requests;  // that the table has entries for
  int64_t extent;    // entries in a row, entries in all for CSR, or packed keys
  int32_t pages;
  Divisor page_size;  // packed keys are one page that holds any number

  static constexpr int64_t kTooShort = INT64_MIN;

  // Where a request's entries, or its packed keys, begin. kTooShort if they do not cover `kv_len`.
  template <Via kVia = Via::kL1>
  KERNRT_HD int64_t origin_of(const Request& request, int32_t kv_len) const {
    const int32_t index = request.index;
    if (kv_len == 0) return 0;
    if (form == Form::kPacked)
      return kv_len <= extent - request.packed_begin ? request.packed_begin : kTooShort;
    if (index >= requests) return kTooShort;
    const int32_t entries = page_size.quotient(kv_len - 1) + 1;
    if (form == Form::kRows) return entries <= extent ? index * row_stride : kTooShort;
    const int64_t begin = indptr.at_offset<kVia>(index * indptr.stride),
                  end = indptr.at_offset<kVia>((index + 1) * indptr.stride);
    return begin >= 0 && end >= begin && end <= extent && entries <= end - begin ? begin * ids.stride
                                                                                 : kTooShort;
  }

  // The entry for a key, as it stands in a table. It may be out of range.
  int64_t page_id(int64_t origin, int32_t key) const {
    return ids.at_offset(origin + page_size.quotient(key) * ids.stride);
  }

  KeyPlace place_of(int64_t origin, int32_t key) const {
    if (form == Form::kPacked) return {0, static_cast<int32_t>(origin) + key};
    return {static_cast<int32_t>(page_id(origin, key)), page_size.remainder(key)};
  }
};

// One list's partial results: normalised fp32 rows, and their log-sum-exps in base 2.
struct Partials {
  float* values;
  float* lse;
  int32_t heads, rows;  // in a slot; `head` below is 0 for the long list, whose slots hold one
  int32_t width;        // a power of two

  KERNRT_HD int32_t index(int32_t slot, int32_t head, int32_t row) const {
    return (slot * heads + head) * rows + row;
  }
};

// The sum of a row's weights, and the exponent, in base 2, that a weight of 1 stands for.
struct alignas(8) RowTotal {
  float peak, mass;
};

// What batch invariance has instead. They are not normalised, and a slot is the number of a state's first
// row.
struct SegmentStates {
  float* sums;
  RowTotal* totals;
  StateRows rows;
  int32_t width;
};

// The scratch of one part's run.
struct Scratch {
  Partials short_partials, long_partials;
  SegmentStates states;
  uint16_t* queries;
  int64_t bytes = 0;

  Scratch() = default;

  Scratch(void* memory, const Shape& shape, const Config& config) {
    Carver carve(memory);
    auto carve_partials = [&](bool splits, int32_t workers, int32_t heads, int32_t tile) {
      Partials partials{.heads = heads,
                        .rows = lesser(tile, shape.max_request_rows()),
                        .width = tile_dim_v(shape.tile_dim())};
      const int64_t count = splits ? round_up(2 * int64_t{workers - 1} * heads * partials.rows, 4) : 0;
      carve(partials.values, count * partials.width);
      carve(partials.lse, count);
      return partials;
    };
    short_partials =
        carve_partials(merges_short(shape, config), config.short_workers, shape.kv_heads, config.short_rows);
    long_partials =
        carve_partials(merges_long(shape, config) && !shape.invariant, config.long_workers, 1, kLongRows);
    states = {.rows = config.segment_keys > 0 ? StateRows(shape, config) : StateRows{},
              .width = long_partials.width};
    carve(states.sums, int64_t{states.rows.end} * states.width);
    carve(states.totals, states.rows.end);
    carve(queries, shape.stages_queries() ? int64_t{shape.max_tokens} * shape.qo_heads * shape.head_dim : 0);
    bytes = static_cast<int64_t>(carve.address - reinterpret_cast<uintptr_t>(memory));
  }
};

struct RunParams {
  Shape shape;
  Config config;
  Schedule schedule;
  Scratch scratch;
  Divisor group;
  // Rows that q, out and lse have. The plan may name more: those are left out.
  int32_t tokens;
  TokenArray q, out, lse;  // lse.data may be null
  KvArray k, v;
  PageTable table;
  // What the softmax multiplies scores by, with log2(e) in it. If `adjusts_scores`, they come to it scaled.
  float scale_log2;
  bool adjusts_scores;
  bool adjusts_rows;       // by v_scale or sinks
  const TokenView* views;  // null where a request's lengths tell what its tokens see
  const int32_t* blocks;
  Divisor block_keys;
  Mask mask;
  Rope rope;
  Scoring scoring;

  // A tile's rows beyond its request count as the last token's.
  template <bool kMayHaveViews = true>
  KERNRT_HD TokenView view_of(const Request& request, int32_t token) const {
    token = lesser(token, request.q_len - 1);
    return kMayHaveViews && views != nullptr ? views[request.q_begin + token]
                                             : dense_view(shape, request, token);
  }

  // The keys of an item that a token sees, but for the mask.
  KERNRT_HD static KeyRange keys_within(const WorkItem& item, const TokenView& view) {
    return {greater(view.keys.begin, item.request.first_key), lesser(view.keys.end, item.key_end)};
  }

  // A key's place in its whole request. `key` must be below its own request's kv_len.
  KERNRT_HD int32_t position_of(int32_t key, int32_t first_block) const {
    if (!shape.sparse) return key;
    const int32_t block = block_keys.quotient(key);
    return key + (blocks[first_block + block] - block) * block_keys.value();
  }

  struct QueryPlace {
    int32_t token, head;
  };

  KERNRT_HD QueryPlace query_of(int32_t q_begin, int32_t kv_head, int32_t row) const {
    const int32_t token = group.quotient(row);
    return {q_begin + token, (kv_head - token) * group.value() + row};
  }

  // Whether a row of a tile is one of the request's, and exists.
  KERNRT_HD bool holds(const Request& request, QueryPlace place) const {
    return place.token < lesser(tokens, request.q_begin + request.q_len);
  }
};

void run_cpu(const PlanParams& params);
void run_cuda(const PlanParams& params, const Stream& stream);

void run_cpu(const PrefixParams& params);
void run_cuda(const PrefixParams& params, const Stream& stream);

void run_cpu(const SparseParams& params);
void run_cuda(const SparseParams& params, const Stream& stream);

// On the CPU, the caller has checked the lengths and the page table.
void run_cpu(const RunParams& params);
void run_cuda(const RunParams& params, const Stream& stream);

}  // namespace kernrt::attention
