// The portable products of 16-bit tokens and 4-bit weights.
//
// A run of a row is one 16-byte chunk, so ldmatrix gives each lane the very word that holds its depths.
#include "kernels/gemm/int4.cuh"
#include "kernels/gemm/portable_mma.cuh"

namespace kernrt::gemm::portable {
namespace {

template <class T>
struct Int4Product {
  using Sum = float;
  static constexpr Element kWeight = Element::kInt4;
  static constexpr int kXBits = 16;

  // The columns' int4_terms. The slot that pads a row holds 0, for runs beyond the depth: the last group's
  // terms might turn their zeros into infinities.
  static constexpr int table_rows(PortableTile tile) { return tile.columns; }

  template <PortableTile kTile, class Table>
  __device__ __forceinline__ static void fill(const Table& table, const Params& params, const Place& place,
                                              int groups) {
    static_assert(kTile.depth <= Table::kGroups * kInt4Run);
    const Factors &scales = params.weight_scale, &zeros = params.weight_zero;
    table.template fill<kTile.columns>(0, place.columns, groups, [&](int row, int group) {
      const int32_t column = place.first_column + row;
      const int8_t* zero = static_cast<const int8_t*>(zeros.data) + zeros.offset(place.matrix, column, group);
      return int4_terms(static_cast<const T*>(scales.data)[scales.offset(place.matrix, column, group)],
                        zeros ? *zero : kDefaultZeroPoint);
    });
    if (threadIdx.x < kTile.columns) table.at(threadIdx.x, Table::kGroups) = 0;
  }

  template <class L>
  __device__ __forceinline__ static void multiply(typename L::Sums& sums, const L& from) {
    const int column = from.share.column + lane_id() / 4;
    uint32_t weights[L::kM][4], x[L::kN][4];
#pragma unroll
    for (int run = 0; run < L::kSpans; ++run) {
      if (run % 2 == 0) from.load_weights(weights, run / 2);
      from.load_x(x, run);
      const int32_t depth = from.first_depth + run * kInt4Run;
      const int slot = depth < from.params.depth ? from.group_size.quotient(depth) - from.table.first_group
                                                 : L::Table::kGroups;
#pragma unroll
      for (int m = 0; m < L::kM; ++m) {
        const uint32_t terms[2] = {from.table.at(column + 16 * m, slot),
                                   from.table.at(column + 16 * m + 8, slot)};
#pragma unroll
        for (int pair = 0; pair < 4; pair += 2) {
          uint32_t wide[4];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            wide[i] = dequantize_pair<T>(weights[m][run % 2 * 2 + i % 2], pair + i / 2, terms[i % 2]);
#pragma unroll
          for (int n = 0; n < L::kN; ++n) multiply_add<T>(sums[m][n], wide, x[n][pair], x[n][pair + 1]);
        }
      }
    }
  }
};

}  // namespace

void run_int4(const Params& params, int tile, const Stream& stream) {
  dispatch_16bit(static_cast<DType>(params.x.element), [&]<class T>() {
    // Without depth there may be no group size.
    launch_mma<Int4Product<T>>(params, tile, stream, greater(params.group_size, kInt4Run));
  });
}

}  // namespace kernrt::gemm::portable
