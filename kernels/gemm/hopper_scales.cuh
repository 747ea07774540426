// The three warps that gather the scales which each step needs. Those have any strides, so no tensor copy
// can.
//
// They fill kScaleSlots slots at a time, in a ring of two such batches. A tile begins a new batch. A warp's
// lanes are four slots of eight rows, which is kind to row-major and to column-major scales.
#pragma once

#include "kernels/gemm/hopper_loader.cuh"
#include "kernels/gemm/int4.cuh"

namespace kernrt::gemm {

template <class S>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Arguments& arguments, S& storage, const Role& role, int warp)
      : arguments_(arguments),
        params_(arguments.params),
        storage_(storage),
        role_(role),
        first_row_(warp * kWarpRows + lane_id() / kScaleSlots) {}

  __device__ __forceinline__ void run() {
    const int32_t slots_per_step = kIsInt4 ? arguments_.config.slots_per_step : 1;
    const int32_t first_slot = role_.first_step * slots_per_step, own_slot = lane_id() % kScaleSlots;
    const int32_t slot_depth = kBlock / slots_per_step;
    if (!params_.indptr) {
      storage_.tile_ring.wait_filled({});
      prefetch_scales(storage_.tiles[0], first_slot * slot_depth);
    }
    wait_for_predecessor();
    typename S::ScaleTurn turn;
    storage_.for_each_tile([&](const Tile& tile) {
      if (tile.matrix < 0) return;
#pragma unroll 1
      for (int32_t done = 0; done < role_.steps * slots_per_step; done += kScaleSlots, turn = turn.next()) {
        const int32_t depth = (first_slot + done + own_slot) * slot_depth;
        uint32_t* slot = storage_.step_scales[turn.stage()][own_slot];
        storage_.scale_ring.wait_drained(turn);
        if constexpr (kIsInt4) {
          gather_int4_terms(tile, depth, slot);
        } else if (depth < params_.depth) {
          gather_block_scales(tile, depth / kBlock, slot);
        }
        storage_.scale_ring.mark_filled_by_lanes(turn);
      }
    });
  }

 private:
  static constexpr bool kIsInt4 = S::kMethod == Method::kDequantised;
  static constexpr int kWarpRows = kWarpSize / kScaleSlots, kRowsAtOnce = kScaleWarps * kWarpRows;
  static constexpr int kMostLoads = 6;  // of one array, in flight

  template <class T>
  __device__ static const T* address_of(const Factors& factors, int32_t matrix, int32_t row, int32_t block) {
    return static_cast<const T*>(factors.data) + factors.offset(matrix, row, block);
  }

  __device__ __forceinline__ void prefetch_scales(const Tile& tile, int32_t depth) const {
    if (tile.tokens == kNoMoreTiles || tile.first_token > 0 || !params_.weight_scale) return;
    const int32_t block = kIsInt4 ? arguments_.config.group_size.quotient(depth) : depth / kBlock;
    const int32_t end = lesser(tile.first_column + S::kColumns, params_.columns);
#pragma unroll 1
    for (int32_t column = tile.first_column + first_row_ * kScaleSlots + lane_id() % kScaleSlots;
         column < end; column += kScaleWarps * kWarpSize) {
      using Scale = std::conditional_t<kIsInt4, uint16_t, float>;
      prefetch(address_of<Scale>(params_.weight_scale, tile.matrix, column, block));
      if (kIsInt4 && params_.weight_zero)
        prefetch(address_of<int8_t>(params_.weight_zero, tile.matrix, column, block));
    }
  }

  // What lies beyond the weights gets a scale of 0.
  __device__ __forceinline__ void gather_int4_terms(const Tile& tile, int32_t depth, uint32_t* slot) const {
    using T = Float16<S::kKind.x>;
    constexpr int kLoads = lesser(kMostLoads, ceil_div(S::kColumns, kRowsAtOnce));
    const int32_t group = arguments_.config.group_size.quotient(depth);
    const int32_t columns =
        depth < params_.depth ? lesser(S::kColumns, params_.columns - tile.first_column) : 0;
    const T* scale = address_of<T>(params_.weight_scale, tile.matrix, tile.first_column + first_row_, group);
    const int8_t* zero =
        address_of<int8_t>(params_.weight_zero, tile.matrix, tile.first_column + first_row_, group);
#pragma unroll 1
    for (int32_t first = first_row_; first < S::kColumns; first += kLoads * kRowsAtOnce) {
      T scales[kLoads];
      int zeros[kLoads];
#pragma unroll
      for (int at = 0; at < kLoads; ++at) {
        const bool exists = first + at * kRowsAtOnce < columns;
        scales[at] = exists ? *scale : T{};
        zeros[at] = exists && params_.weight_zero ? *zero : kDefaultZeroPoint;
        scale += kRowsAtOnce * params_.weight_scale.row_stride;
        zero += kRowsAtOnce * params_.weight_zero.row_stride;
      }
#pragma unroll
      for (int at = 0; at < kLoads; ++at) {
        const int32_t column = first + at * kRowsAtOnce;
        if (column < S::kColumns) slot[row_slot_index(column)] = int4_terms(scales[at], zeros[at]);
      }
    }
  }

  // What lies beyond the tile's tokens is left as it is, since those sums are not stored.
  __device__ __forceinline__ void gather_block_scales(const Tile& tile, int32_t block, uint32_t* slot) const {
    constexpr int kLoads = ceil_div(S::kMaxWidth, kRowsAtOnce);
    static_assert(kLoads <= kMostLoads);
    auto scale_at = [&](const Factors& factors, bool exists, int32_t matrix, int32_t row) {
      return factors && exists ? *address_of<float>(factors, matrix, row, block) : 1.f;
    };
    float of_weights[S::kScaleBlocks], of_tokens[kLoads];
#pragma unroll
    for (int at = 0; at < S::kScaleBlocks; ++at) {
      const int32_t column = tile.first_column + at * kBlock;
      of_weights[at] = scale_at(params_.weight_scale, column < params_.columns, tile.matrix, column);
    }
#pragma unroll
    for (int at = 0; at < kLoads; ++at) {
      const int32_t token = first_row_ + at * kRowsAtOnce;
      of_tokens[at] = scale_at(params_.x_scale, token < tile.tokens, tile.batch, tile.first_token + token);
    }
#pragma unroll
    for (int at = 0; at < kLoads * S::kScaleBlocks; ++at) {
      const int32_t token = first_row_ + at % kLoads * kRowsAtOnce;
      if (token >= tile.tokens) continue;
      slot[at / kLoads * S::kMaxWidth +
           (S::kTokensAreRows ? row_slot_index(token) : column_slot_index(token))] =
          __float_as_uint(of_tokens[at % kLoads] * of_weights[at / kLoads]);
    }
  }

  const Arguments& arguments_;
  const Params& params_;
  S& storage_;
  const Role role_;
  const int32_t first_row_;
};

}  // namespace kernrt::gemm
