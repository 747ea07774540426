// The three warps that gather the scales which each step needs. Those have any strides, so no tensor copy
// can.
//
// They fill kScaleSlots slots at a time, in a ring of two such batches. A tile begins a new batch. A warp's
// lanes are four slots of eight rows, which is kind to row-major and to column-major scales, and each lane
// also takes the row 8 further on. A row beyond the tile repeats its last one, and its sums are never stored.
#pragma once

#include "kernels/gemm/elements.cuh"
#include "kernels/gemm/hopper_storage.cuh"
#include "kernels/gemm/int4.cuh"

namespace kernrt::gemm {

template <class S>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Arguments& arguments, S& storage, const Role& role, int warp)
      : arguments_(arguments),
        config_(arguments.config),
        params_(arguments.params),
        storage_(storage),
        role_(role),
        first_row_(16 * warp + lane_id() / kScaleSlots) {}

  __device__ __forceinline__ void run() {
    const int32_t slots_per_step = kIsInt4 ? config_.slots_per_step : 1,
                  slot_depth = slots_per_step > 1 ? kInt4Run : kBlock;
    const int32_t first_slot = role_.first_step * slots_per_step, own_slot = lane_id() % kScaleSlots;
    if (!params_.indptr)
      prefetch_scales(dense_tile(params_, config_, cluster_index(), role_.member), first_slot * slot_depth);
    S::wait_for_init(config_);
    wait_for_predecessor();
    typename S::ScaleTurn turn;
    storage_.for_each_tile([&](const Tile& tile) __attribute__((always_inline)) {
      if (tile.matrix < 0) return;
#pragma unroll 1
      for (int32_t done = 0; done < role_.steps * slots_per_step; done += kScaleSlots, turn = turn.next()) {
        const int32_t depth = (first_slot + done + own_slot) * slot_depth;
        uint32_t* slot = storage_.step_scales[turn.stage()][own_slot];
        if constexpr (kIsInt4) {
          gather_int4_terms(tile, depth, slot + row_slot_index(first_row_), turn);
        } else {
          gather_block_scales(tile, lesser(depth, params_.depth - 1) / kBlock, slot, turn);
        }
        storage_.scale_ring.mark_filled_by_lanes(turn);
      }
    });
  }

 private:
  static constexpr bool kIsInt4 = S::kMethod == Method::kDequantised;
  static constexpr int kRowsAtOnce = 16 * kScaleWarps;
  using Scale = std::conditional_t<kIsInt4, Float16<S::kKind.x>, float>;

  template <class T>
  __device__ static FactorLine<T> rows_of(const Factors& factors, int32_t matrix, int32_t block) {
    return {factors,
            matrix * factors.matrix_stride + int64_t{block} * static_cast<int32_t>(factors.block_stride),
            factors.row_stride};
  }

  __device__ __forceinline__ void prefetch_scales(const Tile& tile, int32_t depth) const {
    if (tile.first_token > 0 || params_.weight_scale.row_stride == 0) return;
    const int32_t block = kIsInt4 ? config_.group_size.quotient(depth) : depth / kBlock;
    const FactorLine scales = rows_of<Scale>(params_.weight_scale, tile.matrix, block);
    const FactorLine zeros = rows_of<int8_t>(params_.weight_zero, tile.matrix, block);
    const int32_t end = lesser(tile.first_column + S::kColumns, params_.columns);
#pragma unroll 1
    for (int32_t column = tile.first_column + first_row_ / 16 * kWarpSize + lane_id(); column < end;
         column += kScaleWarps * kWarpSize) {
      prefetch(&scales[kIsInt4 ? column : column / kBlock]);
      if (kIsInt4 && params_.weight_zero) prefetch(&zeros[column]);
    }
  }

  // What lies beyond the depth gets a scale of 0.
  __device__ __forceinline__ void gather_int4_terms(const Tile& tile, int32_t depth, uint32_t* own,
                                                    S::ScaleTurn turn) const {
    constexpr int kLoads = 2 * lesser(3, ceil_div(S::kColumns, kRowsAtOnce));
    const int32_t group = config_.group_size.quotient(lesser(depth, params_.depth - 1));
    const FactorLine scale_rows = rows_of<Scale>(params_.weight_scale, tile.matrix, group);
    const FactorLine zero_rows = rows_of<int8_t>(params_.weight_zero, tile.matrix, group);
    const uint32_t kept = depth < params_.depth ? ~0u : 0;
#pragma unroll
    for (int done = 0; done < S::kColumns; done += kLoads / 2 * kRowsAtOnce) {
      Scale scales[kLoads];
      int zeros[kLoads];
#pragma unroll
      for (int at = 0; at < kLoads; ++at) {
        const int32_t row = lesser(first_row_ + done + at / 2 * kRowsAtOnce + at % 2 * 8, S::kColumns - 1);
        const int32_t column = lesser(tile.first_column + row, params_.columns - 1);
        scales[at] = scale_rows[column];
        zeros[at] = zero_rows[column];
      }
      if (done == 0) storage_.scale_ring.wait_drained(turn);
#pragma unroll
      for (int at = 0; at < kLoads; at += 2) {
        const int skipped = done + at / 2 * kRowsAtOnce;
        if (first_row_ + skipped >= S::kColumns) break;
        *reinterpret_cast<uint2*>(own + skipped) = {kept & int4_terms(scales[at], zeros[at]),
                                                    kept & int4_terms(scales[at + 1], zeros[at + 1])};
      }
    }
  }

  __device__ __forceinline__ void gather_block_scales(const Tile& tile, int32_t block, uint32_t* slot,
                                                      S::ScaleTurn turn) const {
    constexpr int kLoads = 2 * ceil_div(S::kMaxWidth, kRowsAtOnce);
    const FactorLine weight_rows = rows_of<float>(params_.weight_scale, tile.matrix, block);
    const FactorLine token_rows = rows_of<float>(params_.x_scale, tile.batch, block);
    const int32_t first_token = tile.first_token + first_row_,
                  last_token = greater(tile.first_token + tile.tokens - 1, 0);
    float of_weights[S::kScaleBlocks], of_tokens[kLoads];
#pragma unroll
    for (int at = 0; at < S::kScaleBlocks; ++at) {
      const uint32_t row =
          S::row_of(arguments_, lesser(tile.first_column + at * kBlock, params_.columns - 1));
      of_weights[at] = weight_rows[row / kBlock];
    }
#pragma unroll
    for (int at = 0; at < kLoads; ++at)
      of_tokens[at] = token_rows[lesser(first_token + at / 2 * kRowsAtOnce + at % 2 * 8, last_token) >>
                                 params_.x_scale.row_shift];
    storage_.scale_ring.wait_drained(turn);
    auto index_of = [](int token) {
      return S::kTokensAreRows ? row_slot_index(token) : column_slot_index(token);
    };
    float* own = reinterpret_cast<float*>(slot) + index_of(first_row_);
#pragma unroll
    for (int at = 0; at < kLoads; ++at) {
      if (first_row_ + at / 2 * kRowsAtOnce >= S::kMaxWidth) break;
#pragma unroll
      for (int band = 0; band < S::kScaleBlocks; ++band)
        own[band * S::kMaxWidth + at / 2 * kRowsAtOnce + index_of(at % 2 * 8)] =
            of_tokens[at] * of_weights[band];
    }
  }

  const Arguments& arguments_;
  const HopperConfig& config_;
  const Params& params_;
  S& storage_;
  const Role role_;
  const int32_t first_row_;
};

// A consumer's place among the slots. A tile's first slot begins a batch.
template <class S>
class ScaleReader {
 public:
  // `own_word` is where in a slot the lane reads.
  __device__ ScaleReader(S& storage, int own_word)
      : storage_(storage), own_(opaque(shared_address(storage.step_scales[0][0] + own_word))) {}

  // Gives the lane's address in the next slot.
  __device__ __forceinline__ uint32_t open() const {
    if (slot_ % kScaleSlots == 0) storage_.scale_ring.wait_filled(turn());
    return own_ + slot_ % (2 * kScaleSlots) * S::kSlotWords * 4;
  }

  __device__ __forceinline__ void close(uint32_t slots) {
    if ((slot_ + slots) % kScaleSlots == 0) storage_.scale_ring.mark_drained_by_lanes(turn());
    slot_ += slots;
  }

  // The same for a whole batch, at its first slot.
  __device__ __forceinline__ uint32_t open_batch() const {
    __builtin_assume(slot_ % kScaleSlots == 0);
    return open();
  }

  __device__ __forceinline__ void close_batch() {
    storage_.scale_ring.mark_drained_by_lanes(turn());
    slot_ += kScaleSlots;
  }

  __device__ __forceinline__ void end_tile() {
    if (slot_ % kScaleSlots != 0) close(kScaleSlots - slot_ % kScaleSlots);
  }

 private:
  __device__ S::ScaleTurn turn() const { return S::ScaleTurn::after(slot_ / kScaleSlots); }

  S& storage_;
  const uint32_t own_;
  uint32_t slot_ = 0;
};

}  // namespace kernrt::gemm
