// The portable products of int8 and FP8.
//
// FP8 becomes fp16 in registers, exactly, on every card. A lane's four bytes then count as the four depths
// that the instruction expects of it. That permutes the depths of a chunk, alike in both operands.
#include "kernels/gemm/portable_mma.cuh"

namespace kernrt::gemm::portable {
namespace {

template <class Weight, class X>
struct Fp8Product {
  using Sum = float;
  static constexpr Element kWeight = Element::kE4M3;
  static constexpr int kXBits = 8;

  // The blocks' scales, or ones: the columns' and then the tokens'.
  static constexpr int table_rows(PortableTile tile) { return tile.columns + tile.tokens; }

  template <PortableTile kTile, class Table>
  __device__ __forceinline__ static void fill(const Table& table, const Params& params, const Place& place,
                                              int blocks) {
    auto scale_of = [&](const Factors& scales, int32_t matrix, int32_t first_row) {
      return [&scales, matrix, first_row, present = params.blocked && scales](int row, int block) {
        const float* scale =
            static_cast<const float*>(scales.data) + scales.offset(matrix, first_row + row, block);
        return __float_as_uint(present ? *scale : 1.f);
      };
    };
    table.template fill<kTile.columns>(0, place.columns, blocks,
                                       scale_of(params.weight_scale, place.matrix, place.first_column));
    table.template fill<kTile.tokens>(kTile.columns, place.tokens, blocks,
                                      scale_of(params.x_scale, place.batch, place.first_token));
  }

  template <class L>
  __device__ __forceinline__ static void multiply_block(typename L::Sums& sums, const L& from, int block) {
    constexpr int kChunks = kBlock / 16;
    uint32_t weights[L::kM][4], x[L::kN][4];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk % 4 == 0) from.load_x(x, (block * kChunks + chunk) / 4);
      if (chunk % 2 == 0) from.load_weights(weights, (block * kChunks + chunk) / 2);
      uint32_t wide_x[L::kN][2];
#pragma unroll
      for (int i = 0; i < 2 * L::kN; ++i) wide_x[i / 2][i % 2] = fp8_to_halves<X>(x[i / 2][chunk % 4], i % 2);
#pragma unroll
      for (int m = 0; m < L::kM; ++m) {
        uint32_t wide[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) wide[i] = fp8_to_halves<Weight>(weights[m][chunk % 2 * 2 + i % 2], i / 2);
#pragma unroll
        for (int n = 0; n < L::kN; ++n) multiply_add<Half>(sums[m][n], wide, wide_x[n][0], wide_x[n][1]);
      }
    }
  }

  template <class L>
  __device__ __forceinline__ static void multiply(typename L::Sums& totals, const L& from) {
    static_assert(L::Share::kDepth % kBlock == 0 && L::kShape.depth <= L::Table::kGroups * kBlock);
    const int column = from.share.column + lane_id() / 4;
    const int token = L::kShape.columns + from.share.token + lane_id() % 4 * 2;
#pragma unroll
    for (int block = 0; block < L::Share::kDepth / kBlock; ++block) {
      typename L::Sums sums = {};
      multiply_block(sums, from, block);
      const int slot = from.first_depth / kBlock + block - from.table.first_group;
#pragma unroll
      for (int m = 0; m < L::kM; ++m) {
#pragma unroll
        for (int n = 0; n < L::kN; ++n) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float scale = __uint_as_float(from.table.at(token + 8 * n + i % 2, slot)) *
                                __uint_as_float(from.table.at(column + 16 * m + i / 2 * 8, slot));
            totals[m][n][i] = fmaf(sums[m][n][i], scale, totals[m][n][i]);
          }
        }
      }
    }
  }
};

}  // namespace

void run_8bit(const Params& params, int tile, const Stream& stream) {
  if (params.weight.element == Element::kInt8) return launch_mma<PlainProduct<int8_t>>(params, tile, stream);
  dispatch_fp8(static_cast<DType>(params.weight.element), [&]<class Weight>() {
    dispatch_fp8(static_cast<DType>(params.x.element),
                 [&]<class X>() { launch_mma<Fp8Product<Weight, X>>(params, tile, stream, kBlock); });
  });
}

}  // namespace kernrt::gemm::portable
