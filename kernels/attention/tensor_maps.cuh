// Describes Q, K and V to Hopper's copy engine, anew for each call.
#pragma once

#include <numeric>

#include "kernels/attention/params.h"
#include "kernels/common/hopper.cuh"

namespace kernrt::attention {

inline constexpr int kConsumerRows = kLongRows / 2;

// Each box lands as Tile has it.
struct TensorMaps {
  CUtensorMap q;     // (column, head, token, 128-byte line, nothing)
  CUtensorMap k, v;  // (head and column, slot, 128-byte line, group of 8 slots, page)
  int32_t box_rows;  // of K and V: a multiple of 8 that divides a page and a block; 0 if they have no maps
  bool has_q;
};

inline bool map_queries(CUtensorMap& map, const RunParams& params) {
  const int64_t group = params.shape.group(), lines = params.shape.head_dim / 64;
  return kConsumerRows % group == 0 &&
         hopper::encode_map(map, params.q.data,
                            {{.size = 64, .stride = 1, .box = 64},
                             {params.shape.qo_heads, params.q.head_stride, group},
                             {params.tokens, params.q.token_stride, kConsumerRows / group},
                             {lines, 64, lines},
                             {1, 0, 1}});
}

inline bool map_keys(CUtensorMap& map, const RunParams& params, const KvArray& array, int dim, int box_rows) {
  const PageTable& table = params.table;
  const int64_t slots = table.form == PageTable::Form::kPacked ? table.extent : table.page_size.value();
  const int64_t columns = (params.shape.kv_heads - 1) * array.head_stride + 64;
  return columns >= 64 && hopper::encode_map(map, array.data,
                                             {{.size = columns, .stride = 1, .box = 64},
                                              {slots, array.slot_stride, 8},
                                              {dim / 64, 64, dim / 64},
                                              {box_rows / 8, 8 * array.slot_stride, box_rows / 8},
                                              {table.pages, array.page_stride, 1}});
}

inline TensorMaps tensor_maps(const RunParams& params) {
  const PageTable& table = params.table;
  const int block = params.config.long_step;
  const int rows = table.form == PageTable::Form::kPacked ? block : std::gcd(block, table.page_size.value());
  TensorMaps maps{};
  maps.has_q = map_queries(maps.q, params);
  if (rows % 8 == 0 && map_keys(maps.k, params, params.k, params.shape.head_dim, rows) &&
      map_keys(maps.v, params, params.v, params.shape.head_dim_v, rows)) {
    maps.box_rows = rows;
  }
  return maps;
}

}  // namespace kernrt::attention
