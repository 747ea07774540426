// What the portable kernels do before and after their mainloops: find a CTA's tile, and store it.
//
// Finished sums pass through shared memory, over the mainloop's stages, as [depth warp][token][column].
// That adds the depth's parts in a fixed order, and lets neighbouring threads store neighbouring columns.
#pragma once

#include <climits>
#include <utility>

#include "kernels/common/async_copy.cuh"
#include "kernels/gemm/elements.cuh"
#include "kernels/gemm/portable_choice.h"
#include "kernels/gemm/segment_cursor.cuh"

namespace kernrt::gemm::portable {

inline constexpr int kThreads = kPortableWarps * kWarpSize;

// Each has a source file of its own, so that they compile side by side.
void run_8bit(const Params& params, int tile, const Stream& stream);
void run_int4(const Params& params, int tile, const Stream& stream);
void run_float32(const Params& params, int tile, const Stream& stream);

// Kernels name their tile by its place, since nvcc cannot launch one with a struct as a template argument.
template <Element kWeight, int kAt>
inline constexpr PortableTile kTileAt = portable_tiles(kWeight)[kAt];

// Calls `body.template operator()<tile>()`.
template <Element kWeight, class Body>
void dispatch_tile(int tile, Body&& body) {
  [&]<int... kAt>(std::integer_sequence<int, kAt...>) {
    ((tile == kAt ? body.template operator()<kAt>() : void()), ...);
  }(std::make_integer_sequence<int, portable_tiles(kWeight).size()>{});
}

__device__ __forceinline__ char* shared_storage() {
  extern __shared__ __align__(128) char portable_storage[];
  return portable_storage;
}

// CTAs that run together should share operands in L2. So the grid's x runs through a band of a few tiles of
// tokens and then through the columns, and its y and z count the bands.
template <auto kKernel, PortableTile kTile, int kSharedBytes, class... Args>
void launch_tiles(const Params& params, const Stream& stream, const Args&... args) {
  static_assert(kSharedBytes <= 99 * 1024);
  constexpr int kMaxBand = 8, kMaxGridY = 65535;
  const int64_t token_tiles = max_token_tiles(params, kTile.tokens);
  if (token_tiles > INT32_MAX / 2)
    fail(ErrorKind::kValue, "a matrix product has too many rows in its batches");
  const int64_t bands = ceil_div(token_tiles, kMaxBand), layers = ceil_div(bands, kMaxGridY);
  const auto band = static_cast<int32_t>(ceil_div(token_tiles, bands));
  const dim3 grid(band * ceil_div<int64_t>(params.columns, kTile.columns), ceil_div(bands, layers), layers);
  launch<kKernel>({grid, kThreads, kSharedBytes}, stream, params, band, args...);
}

// The part of a tile that lies within its segment and the result. A CTA beyond the last has no tokens.
struct Place {
  int32_t batch, matrix, first_token, tokens, first_column, columns;
};

template <PortableTile kTile>
__device__ __forceinline__ Place find_place(const Params& params, int32_t band) {
  const int32_t tile = (blockIdx.z * gridDim.y + blockIdx.y) * band + blockIdx.x % band;
  const auto [segment, first_tile, tiles] = SegmentCursor().find(params, kTile.tokens, tile);
  if (tiles == 0) return {};
  const int32_t skipped = (tile - first_tile) * kTile.tokens,
                first_column = blockIdx.x / band * kTile.columns;
  return {.batch = segment.batch,
          .matrix = segment.matrix,
          .first_token = segment.first_token + skipped,
          .tokens = lesser(segment.tokens - skipped, kTile.tokens),
          .first_column = first_column,
          .columns = lesser(params.columns - first_column, kTile.columns)};
}

// The address of a row's first element.
template <int kBits>
__device__ __forceinline__ const char* row_start(const Operand& operand, int64_t matrix, int64_t row) {
  return static_cast<const char*>(operand.data) + matrix * operand.matrix_bytes +
         row * (operand.transposed ? kBits / 8 : operand.line_bytes);
}

// Writes a tile that has no weights. Returns whether the CTA is then done.
__device__ __forceinline__ bool settle_without_weights(const Params& params, const Place& place) {
  if (place.matrix >= 0) return place.tokens == 0;
  const uint32_t bits = place.matrix == kPadding ? 0 : ~0u;  // a NaN in every format, and -1
  if (static_cast<int>(threadIdx.x) >= place.columns) return true;
#pragma unroll 1
  for (int token = 0; token < place.tokens; ++token) {
    const int64_t offset =
        params.out.offset(0, place.first_token + token, 0) + place.first_column + threadIdx.x;
    if (is_16bit(params.out.element)) {
      static_cast<uint16_t*>(params.out.data)[offset] = static_cast<uint16_t>(bits);
    } else {
      static_cast<uint32_t*>(params.out.data)[offset] = bits;
    }
  }
  return true;
}

// Where a warp's share of the tile starts.
template <PortableTile kTile>
struct WarpShare {
  static constexpr int kColumns = kTile.columns / kTile.column_warps,
                       kTokens = kTile.tokens / kTile.token_warps, kDepth = kTile.depth / kTile.depth_warps();
  int column, token, depth_warp;

  __device__ __forceinline__ WarpShare() {
    const unsigned warp = warp_id();
    column = warp % kTile.column_warps * kColumns;
    token = warp / kTile.column_warps % kTile.token_warps * kTokens;
    depth_warp = kTile.depth_warps() > 1 ? warp / (kTile.column_warps * kTile.token_warps) : 0;
  }
};

template <class T>
struct alignas(16) Quad {
  T at[4];
};

// `kLoopBytes` of shared memory are the mainloop's, until `begin` returns.
template <PortableTile kTile, class Sum, int kLoopBytes>
class Epilogue {
  static_assert(kTile.columns <= kThreads && kTile.tokens <= kThreads);
  static constexpr int kPitch = kTile.columns + 4;  // spreads a tensor core's results over the banks
  static constexpr int kSumBytes = kTile.depth_warps() * kTile.tokens * kPitch * sizeof(Sum);
  static constexpr int kTermsAt = round_up(greater(kLoopBytes, kSumBytes), 16);

  struct Terms {
    float column_scales[kTile.columns], biases[kTile.columns], token_scales[kTile.tokens];
  };

 public:
  static constexpr int kSharedBytes = kTermsAt + sizeof(Terms);

  // Best called while the first stages are in flight, which hides its loads.
  __device__ __forceinline__ static void prepare(const Params& params, const Place& place) {
    const int at = threadIdx.x;
    float token_scale = 1.f, column_scale = 1.f, bias = 0.f;
    if (at < place.tokens && params.scales_tokens_last())
      token_scale = scale_at(params.x_scale, place.batch, place.first_token + at);
    if (at < place.columns && params.scales_columns_last())
      column_scale = scale_at(params.weight_scale, place.matrix, place.first_column + at);
    if (at < place.columns && params.bias)
      bias = load_factor(params.bias, params.bias.offset(place.matrix, place.first_column + at));
    if (at < kTile.tokens) terms().token_scales[at] = params.alpha * token_scale;
    if (at < kTile.columns) {
      terms().column_scales[at] = column_scale;
      terms().biases[at] = bias;
    }
  }

  __device__ __forceinline__ static void begin() {
    wait_for_copies<0>();
    __syncthreads();
  }

  __device__ __forceinline__ static Sum& sum_at(int depth_warp, int token, int column) {
    return reinterpret_cast<Sum*>(shared_storage())[(depth_warp * kTile.tokens + token) * kPitch + column];
  }

  // Once each thread has written its sums.
  __device__ __forceinline__ static void store(const Params& params, const Place& place) {
    __syncthreads();
    constexpr int kQuads = kTile.columns / 4;
    const int column = threadIdx.x % kQuads * 4, count = place.columns - column;
    if (count <= 0) return;
    const auto scales = quad_at(terms().column_scales[column]), biases = quad_at(terms().biases[column]);
#pragma unroll 1
    for (int token = threadIdx.x / kQuads; token < place.tokens; token += kThreads / kQuads) {
      Quad<Sum> sums = quad_at(sum_at(0, token, column));
#pragma unroll
      for (int part = 1; part < kTile.depth_warps(); ++part) {
        const Quad<Sum> more = quad_at(sum_at(part, token, column));
#pragma unroll
        for (int i = 0; i < 4; ++i) sums.at[i] += more.at[i];
      }

      const int64_t out_token = place.first_token + token, out_column = place.first_column + column;
      const int64_t offset = params.out.offset(place.batch, out_token, 0) + out_column;
      if (std::is_integral_v<Sum> && params.out.element == Element::kInt32) {
        store_quad(static_cast<Sum*>(params.out.data) + offset, sums.at, count);
        continue;
      }
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] =
            finish(static_cast<float>(sums.at[i]), terms().token_scales[token], scales.at[i], biases.at[i]);
      if (params.c.data) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (i < count) values[i] = add_scaled_c(params, place.batch, out_token, out_column + i, values[i]);
      }
      store_floats(params.out, offset, values, count);
    }
  }

 private:
  __device__ __forceinline__ static Terms& terms() {
    return *reinterpret_cast<Terms*>(shared_storage() + kTermsAt);
  }

  __device__ __forceinline__ static float scale_at(const Factors& scales, int32_t matrix, int32_t row) {
    return static_cast<const float*>(scales.data)[scales.offset(matrix, row)];
  }

  template <class T>
  __device__ __forceinline__ static Quad<T> quad_at(const T& first) {
    return *reinterpret_cast<const Quad<T>*>(&first);
  }

  // Stores the first `count`, if that is less than 4.
  template <class T>
  __device__ __forceinline__ static void store_quad(T* target, const T (&values)[4], int count) {
    struct alignas(4 * sizeof(T)) Whole {
      T at[4];
    };
    if (count >= 4 && reinterpret_cast<uintptr_t>(target) % sizeof(Whole) == 0) {
      *reinterpret_cast<Whole*>(target) = {values[0], values[1], values[2], values[3]};
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (i < count) target[i] = values[i];
  }

  __device__ __forceinline__ static void store_floats(const Result<void*>& out, int64_t offset,
                                                      const float (&values)[4], int count) {
    if (out.element == Element::kFloat32)
      return store_quad(static_cast<float*>(out.data) + offset, values, count);
    uint16_t halves[4];
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t pair = out.element == Element::kFloat16 ? pack_pair<Half>(values[i], values[i + 1])
                                                             : pack_pair<BFloat16>(values[i], values[i + 1]);
      halves[i] = static_cast<uint16_t>(pair);
      halves[i + 1] = static_cast<uint16_t>(pair >> 16);
    }
    store_quad(static_cast<uint16_t*>(out.data) + offset, halves, count);
  }
};

}  // namespace kernrt::gemm::portable
