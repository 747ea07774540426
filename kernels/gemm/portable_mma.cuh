// The portable mainloop for the tensor cores. A CTA of four warps makes one tile of the result.
//
// Weights are always the instruction's 16-row operand and tokens its 8-column one, so that few tokens waste
// little. All threads copy a ring of stages with cp.async, with one barrier a stage: it publishes the oldest
// stage, and frees the one that was multiplied last.
//
// A `Product` multiplies a warp's share of a stage. Its members are:
//   Sum, kWeight, kXBits        the types; kWeight stands for any element of its family
//   table_rows(tile)            the rows of its FactorTable, or 0
//   fill(...), multiply(...)    as the kernel calls them; the first only with a table
//
// Each warp sums its depths in order. Tiles for few tokens give each warp a quarter of every stage's depth.
#pragma once

#include <bit>

#include "kernels/common/divisor.h"
#include "kernels/common/tensor_core.cuh"
#include "kernels/gemm/portable_panel.cuh"

namespace kernrt::gemm::portable {

// A word for each of a tile's rows, and for each of several groups or blocks of the depth. Scales may have
// any strides and be narrower than a cp.async, so they cannot travel with the stages. Instead the CTA stops
// to load many stages' worth at once.
template <int kRows>
struct FactorTable {
  static constexpr int kGroups = lesser<int>(std::bit_floor(2048u / greater(kRows, 1)), 32);
  static constexpr int kPitch = kGroups + 1;  // odd, for the banks
  static constexpr int kBytes = kRows * kPitch * 4;

  uint32_t* words;
  int32_t first_group = -kGroups;

  __device__ __forceinline__ uint32_t& at(int row, int slot) const { return words[row * kPitch + slot]; }

  // Sets kCount rows from `first_row` to `word(row, group)`, counting them from 0. Beyond `rows` and `groups`
  // the words are 0, but `word` is still called, within the bounds, so that no branch separates the loads.
  template <int kCount, class Word>
  __device__ __forceinline__ void fill(int first_row, int rows, int groups, Word word) const {
    constexpr int kStep = kThreads / kGroups;
    static_assert(kCount % kStep == 0);
    const int row = threadIdx.x / kGroups, slot = threadIdx.x % kGroups, group = first_group + slot;
    uint32_t loaded[kCount / kStep];
#pragma unroll
    for (int i = 0; i < kCount / kStep; ++i)
      loaded[i] = word(lesser(row + i * kStep, rows - 1), lesser(group, groups - 1));
#pragma unroll
    for (int i = 0; i < kCount / kStep; ++i)
      at(first_row + row + i * kStep, slot) = group < groups ? loaded[i] : 0;
  }
};

template <class Product, PortableTile kTile>
struct Layout {
  static constexpr PortableTile kShape = kTile;
  using Share = WarpShare<kTile>;
  using Weights = Panel<kTile.columns, kTile.depth, bits_of(Product::kWeight)>;
  using X = Panel<kTile.tokens, kTile.depth, Product::kXBits>;
  using Table = FactorTable<Product::table_rows(kTile)>;
  static constexpr int kStageBytes = Weights::kBytes + X::kBytes, kRingBytes = kTile.stages * kStageBytes;
  using End = Epilogue<kTile, typename Product::Sum, kRingBytes + Table::kBytes>;

  // A warp's results are kM by kN of the instruction's.
  static constexpr int kM = Share::kColumns / 16, kN = Share::kTokens / 8;
  using Sums = typename Product::Sum[kM][kN][4];
};

// A warp's share of one stage, which has the names of its Layout too.
template <class L, bool kWeightTransposed, bool kXTransposed>
struct Fragments : L {
  // A span is 64 bytes of each token.
  static constexpr int kSpans = L::X::bytes_in(L::Share::kDepth) / 64;

  const Params& params;
  const typename L::Table& table;
  const typename L::Share& share;
  const Divisor& group_size;
  uint32_t weight_address, x_address;
  uint32_t first_depth;  // of the warp

  template <bool kTransposed>
  __device__ __forceinline__ static void load(uint32_t (&into)[4], uint32_t address) {
    kTransposed ? load_matrices_transposed(into, address) : load_matrices(into, address);
  }

  // 32 bytes of 16 rows: the first 16 bytes of rows 0 to 7 and of rows 8 to 15, and then the second.
  __device__ __forceinline__ void load_weights(uint32_t (&into)[L::kM][4], int step) const {
#pragma unroll
    for (int m = 0; m < L::kM; ++m)
      load<kWeightTransposed>(into[m], L::Weights::moved(weight_address, 16 * m, 2 * step));
  }

  // A span's four chunks, of 8 tokens.
  __device__ __forceinline__ void load_x(uint32_t (&into)[L::kN][4], int span) const {
#pragma unroll
    for (int n = 0; n < L::kN; ++n) load<kXTransposed>(into[n], L::X::moved(x_address, 8 * n, 4 * span));
  }
};

// For operands that the tensor cores take as they are: fp16, bf16 and int8.
template <class T>
struct PlainProduct {
  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;
  static constexpr Element kWeight = std::is_same_v<T, int8_t> ? Element::kInt8 : Element::kFloat16;
  static constexpr int kXBits = bits_of(kWeight);
  static constexpr int table_rows(PortableTile) { return 0; }

  template <class L>
  __device__ __forceinline__ static void multiply(typename L::Sums& sums, const L& from) {
    uint32_t weights[L::kM][4], x[L::kN][4];
#pragma unroll
    for (int step = 0; step < 2 * L::kSpans; ++step) {
      if (step % 2 == 0) from.load_x(x, step / 2);
      from.load_weights(weights, step);
#pragma unroll
      for (int m = 0; m < L::kM; ++m) {
#pragma unroll
        for (int n = 0; n < L::kN; ++n) {
          const uint32_t first = x[n][step % 2 * 2], second = x[n][step % 2 * 2 + 1];
          if constexpr (std::is_same_v<T, int8_t>) {
            multiply_add_int8(sums[m][n], weights[m], first, second);
          } else {
            multiply_add<T>(sums[m][n], weights[m], first, second);
          }
        }
      }
    }
  }
};

template <class Product, int kAt>
__global__ void __launch_bounds__(kThreads, 2) mma_kernel(const __grid_constant__ Params params, int32_t band,
                                                          const __grid_constant__ Divisor group_size) {
  constexpr PortableTile kTile = kTileAt<Product::kWeight, kAt>;
  using L = Layout<Product, kTile>;
  wait_for_predecessor();
  const Place place = find_place<kTile>(params, band);
  if (settle_without_weights(params, place)) return;

  const typename L::Weights weights(params.weight, place.matrix, place.first_column, place.columns);
  const typename L::X x(params.x, place.batch, place.first_token, place.tokens);
  const uint32_t ring = shared_address(shared_storage()), depth = params.depth;
  auto copy_stage = [&](int stage, uint32_t first_depth) {
    if (first_depth < depth) {
      const int count = lesser<uint32_t>(depth - first_depth, kTile.depth);
      weights.copy(ring + stage * L::kStageBytes, first_depth, count);
      x.copy(ring + stage * L::kStageBytes + L::Weights::kBytes, first_depth, count);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kTile.stages - 1; ++stage) copy_stage(stage, stage * kTile.depth);
  L::End::prepare(params, place);

  const typename L::Share share;
  const int lane = lane_id(), warp_depth = share.depth_warp * share.kDepth;
  const uint32_t weight_address =
      ring + L::Weights::offset(share.column + lane % 16, L::Weights::bytes_in(warp_depth) / 16 + lane / 16);
  const uint32_t x_address = ring + L::Weights::kBytes +
                             L::X::offset(share.token + lane % 8, L::X::bytes_in(warp_depth) / 16 + lane / 8);
  typename L::Table table{reinterpret_cast<uint32_t*>(shared_storage() + L::kRingBytes)};

  typename L::Sums sums = {};
  int stage = 0, free_stage = kTile.stages - 1;
#pragma unroll 1
  for (uint32_t first_depth = 0; first_depth < depth; first_depth += kTile.depth) {
    if constexpr (L::Table::kBytes > 0) {
      if (group_size.quotient(first_depth + kTile.depth - 1) >= table.first_group + table.kGroups) {
        __syncthreads();
        table.first_group = group_size.quotient(first_depth);
        Product::template fill<kTile>(table, params, place, group_size.quotient(depth - 1) + 1);
      }
    }
    wait_for_copies<kTile.stages - 2>();
    __syncthreads();
    copy_stage(free_stage, first_depth + (kTile.stages - 1) * kTile.depth);
    weights.with_layout([&](auto weight_transposed) {
      x.with_layout([&](auto x_transposed) {
        using From = Fragments<L, decltype(weight_transposed)::value, decltype(x_transposed)::value>;
        Product::multiply(sums, From{{},
                                     params,
                                     table,
                                     share,
                                     group_size,
                                     weight_address + stage * L::kStageBytes,
                                     x_address + stage * L::kStageBytes,
                                     first_depth + warp_depth});
      });
    });
    free_stage = stage;
    stage = stage + 1 < kTile.stages ? stage + 1 : 0;
  }

  L::End::begin();
#pragma unroll
  for (int m = 0; m < L::kM; ++m) {
#pragma unroll
    for (int n = 0; n < L::kN; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        L::End::sum_at(share.depth_warp, share.token + 8 * n + lane % 4 * 2 + i % 2,
                       share.column + 16 * m + lane / 4 + i / 2 * 8) = sums[m][n][i];
      }
    }
  }
  L::End::store(params, place);
}

// `group_size` is the depth that a word of the product's table serves.
template <class Product>
void launch_mma(const Params& params, int tile, const Stream& stream, int32_t group_size = 1) {
  dispatch_tile<Product::kWeight>(tile, [&]<int kAt>() {
    constexpr PortableTile kTile = kTileAt<Product::kWeight, kAt>;
    launch_tiles<mma_kernel<Product, kAt>, kTile, Layout<Product, kTile>::End::kSharedBytes>(
        params, stream, Divisor(group_size));
  });
}

}  // namespace kernrt::gemm::portable
