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

// Maps count in pairs of bytes, and move lines of 128 bytes.
inline constexpr int kLineElements = 64;

// A box's last line must not reach beyond a row, unless it is its only one and the map ends there.
inline bool map_queries(CUtensorMap& map, const RunParams& params, int element_bytes, int tile_bytes) {
  const int64_t group = params.shape.group(), bytes = params.shape.head_dim * element_bytes,
                lines = ceil_div(tile_bytes, 128);
  return kConsumerRows % group == 0 && bytes == tile_bytes && (lines == 1 || bytes % 128 == 0) &&
         hopper::encode_map(
             map, params.q.data,
             {{.size = lesser<int64_t>(bytes / 2, kLineElements), .stride = 1, .box = kLineElements},
              {params.shape.qo_heads, params.q.head_stride * element_bytes / 2, group},
              {params.tokens, params.q.token_stride * element_bytes / 2, kConsumerRows / group},
              {lines, kLineElements, lines},
              {1, 0, 1}});
}

// Rows that the kernel pads have no map, since a box would bring the next head in place of zeros.
inline bool map_keys(CUtensorMap& map, const RunParams& params, const KvArray& array, int tile_bytes,
                     int box_rows) {
  const PageTable& table = params.table;
  const int64_t slots = table.form == PageTable::Form::kPacked ? table.extent : table.page_size.value();
  const int64_t lines = ceil_div(tile_bytes, 128);
  const int64_t columns =
      (params.shape.kv_heads - 1) * array.head_stride / 2 + lesser(tile_bytes / 2, kLineElements);
  return array.row_bytes == tile_bytes && (lines == 1 || tile_bytes % 128 == 0) && array.head_stride >= 0 &&
         hopper::encode_map(map, array.data,
                            {{.size = columns, .stride = 1, .box = kLineElements},
                             {slots, array.slot_stride / 2, 8},
                             {lines, kLineElements, lines},
                             {box_rows / 8, 8 * array.slot_stride / 2, box_rows / 8},
                             {table.pages, array.page_stride / 2, 1}});
}

template <class Head>
TensorMaps tensor_maps(const RunParams& params, int block_keys) {
  constexpr int kBytes = Head::kFp8 ? 1 : 2;
  const Shape& shape = params.shape;
  int rows = std::gcd(block_keys, params.config.long_step);
  if (params.table.form != PageTable::Form::kPacked) rows = std::gcd(rows, params.table.page_size.value());
  if (shape.sparse) rows = std::gcd(rows, params.block_keys.value());
  TensorMaps maps{};
  maps.has_q = map_queries(maps.q, params, kBytes, kBytes * Head::kDim);
  if (rows % 8 == 0 && size_of(shape.kv_dtype) == kBytes && !shape.rotates &&
      map_keys(maps.k, params, params.k, kBytes * Head::kDim, rows) &&
      map_keys(maps.v, params, params.v, kBytes * Head::kDimV, rows)) {
    maps.box_rows = rows;
  }
  return maps;
}

}  // namespace kernrt::attention
