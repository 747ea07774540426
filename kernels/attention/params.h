// The arguments of the planner and of the attention kernels. Strides are in elements.
#pragma once

#include "kernels/attention/schedule.h"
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
};

// q or the output: [tokens, heads, dim]. With a dim of 1, the log-sum-exp.
struct TokenArray {
  void* data;
  int64_t token_stride, head_stride;

  template <class T>
  KERNRT_HD T* at(int32_t token, int32_t head) const {
    return static_cast<T*>(data) + token * token_stride + head * head_stride;
  }
};

// Where a key is: its page and its place in it. Packed keys are all on page 0.
struct KeyPlace {
  int32_t page, slot;
};

struct KvArray {
  const void* data;
  int64_t page_stride, slot_stride, head_stride;

  template <class T>
  KERNRT_HD const T* at(KeyPlace place, int32_t head) const {
    // Unsigned factors spare the GPU a third of the multiplications.
    return static_cast<const T*>(data) + static_cast<uint32_t>(head) * head_stride +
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

  // Where a request's entries, or its packed keys, begin. kTooShort if they do not cover its length.
  template <Via kVia = Via::kL1>
  KERNRT_HD int64_t origin_of(int32_t index, const Request& request) const {
    if (request.kv_len == 0) return 0;
    if (form == Form::kPacked)
      return request.kv_len <= extent - request.packed_begin ? request.packed_begin : kTooShort;
    if (index >= requests) return kTooShort;
    const int32_t entries = page_size.quotient(request.kv_len - 1) + 1;
    if (form == Form::kRows) return entries <= extent ? index * row_stride : kTooShort;
    const int64_t begin = indptr.at_offset<kVia>(index * indptr.stride),
                  end = indptr.at_offset<kVia>((index + 1) * indptr.stride);
    return begin >= 0 && end >= begin && end <= extent && entries <= end - begin ? begin * ids.stride
                                                                                 : kTooShort;
  }

  // The entry for a key, as it stands in the table. It may be out of range.
  KERNRT_HD int64_t page_id(int64_t origin, int32_t key) const {
    return form == Form::kPacked ? 0 : ids.at_offset(origin + page_size.quotient(key) * ids.stride);
  }

  KERNRT_HD bool is_page(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(pages);
  }

  KERNRT_HD int32_t slot_of(int64_t origin, int32_t key) const {
    return form == Form::kPacked ? static_cast<int32_t>(origin) + key : page_size.remainder(key);
  }
};

// One list's partial results: normalised fp32 rows, and their log-sum-exps in base 2.
struct Partials {
  float* values;
  float* lse;
  int32_t heads, rows;  // in a slot; `head` below is 0 for the long list, whose slots hold one

  KERNRT_HD int32_t index(int32_t slot, int32_t head, int32_t row) const {
    return (slot * heads + head) * rows + row;
  }
};

// The scratch of one run.
struct Scratch {
  Partials short_partials, long_partials;
  int64_t bytes = 0;

  Scratch() = default;

  Scratch(void* memory, const Shape& shape, const Config& config) {
    auto carve = [&](bool splits, int32_t workers, int32_t heads, int32_t tile) {
      const int32_t rows = lesser(tile, shape.max_request_rows());
      const int64_t count = splits ? round_up(2 * int64_t{workers - 1} * heads * rows, 4) : 0;
      const uintptr_t values = reinterpret_cast<uintptr_t>(memory) + bytes;
      bytes += count * (shape.head_dim_v + 1) * sizeof(float);
      return Partials{reinterpret_cast<float*>(values),
                      reinterpret_cast<float*>(values + count * shape.head_dim_v * sizeof(float)), heads,
                      rows};
    };
    short_partials =
        carve(merges_short(shape, config), config.short_workers, shape.kv_heads, config.short_rows);
    long_partials = carve(merges_long(shape, config), config.long_workers, 1, kLongRows);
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
  float scale_log2;  // sm_scale * log2(e)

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

// On the CPU, the caller has checked the lengths and the page table.
void run_cpu(const RunParams& params);
void run_cuda(const RunParams& params, const Stream& stream);

}  // namespace kernrt::attention
