// Tiles that stay FP8 in shared memory.
//
// ldmatrix transposes only 16-bit elements, here pairs of V's columns. So in each 16 columns of a product
// with V, the even ones come out first and then the odd ones, and a lane ends up with four neighbours.
#pragma once

#include "kernels/attention/tiles.cuh"

namespace kernrt::attention {

// Of a row of such a product, the four columns from 16 * step + 2 * lane_column().
template <int kDim>
__device__ __forceinline__ float4 neighbouring_sums(const Fragment<kDim>& sums, int step, int half) {
  const float *even = &sums.values[2 * step][2 * half], *odd = &sums.values[2 * step + 1][2 * half];
  return {even[0], odd[0], even[1], odd[1]};
}

// scores = Q K^T, with Q as load_query_tile gives it.
template <class Head, class Stored, int kKeys, int kTiles>
__device__ __forceinline__ void multiply_fp8_keys(Fragment<kKeys> (&scores)[kTiles], uint32_t k_tile,
                                                  const uint32_t (&q)[kTiles][Head::kDim / 16][4]) {
  using T = Head::Element;
  using Rows = Head::KeyTile;
  const uint32_t address = k_tile + Rows::columns_first();
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) scores[tile] = {};
#pragma unroll
  for (int step = 0; step < Head::kDim / 32; ++step) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t quads[4];
      load_matrices(quads, Rows::advance(address, step) + key * Rows::kRowBytes);
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const uint2 k = widen_quad<T, Stored>(quads[at]);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile)
          multiply_add<T>(scores[tile].values[key / 8 + at / 2], q[tile][2 * step + at % 2], k.x, k.y);
      }
    }
  }
}

// sums += weights V
template <class Head, class Stored, int kTiles, int kKeySteps>
__device__ __forceinline__ void multiply_fp8_values(OnlineSoftmax<Head::kDimV> (&rows)[kTiles],
                                                    const uint32_t (&weights)[kTiles][kKeySteps][4],
                                                    uint32_t v_tile) {
  using T = Head::Element;
  using Rows = Head::ValueTile;
  const uint32_t address = v_tile + Rows::rows_first();
#pragma unroll
  for (int key = 0; key < 16 * kKeySteps; key += 16) {
#pragma unroll
    for (int step = 0; step < Head::kDimV / 32; ++step) {
      uint32_t quads[4];  // each is two keys by two columns
      load_matrices_transposed(quads, Rows::advance(address, step) + key * Rows::kRowBytes);
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        const uint2 first = widen_quad<T, Stored>(__byte_perm(quads[2 * chunk], 0, 0x3120));
        const uint2 second = widen_quad<T, Stored>(__byte_perm(quads[2 * chunk + 1], 0, 0x3120));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          multiply_add<T>(rows[tile].sums.values[4 * step + 2 * chunk], weights[tile][key / 16], first.x,
                          second.x);
          multiply_add<T>(rows[tile].sums.values[4 * step + 2 * chunk + 1], weights[tile][key / 16], first.y,
                          second.y);
        }
      }
    }
  }
}

}  // namespace kernrt::attention
