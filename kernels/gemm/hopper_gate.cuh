// Stages the gated activation of a tile's sums. Gates and ups are first rounded to 16 bits, as if they had
// been stored, and the arithmetic is that of the separate kernels.
#pragma once

#include "kernels/activation/source.cuh"
#include "kernels/gemm/hopper_stager.cuh"
#include "kernels/quantize/sink.cuh"

namespace kernrt::gemm {

template <class S>
class GatedStager : public Stager<S> {
 public:
  using Stager<S>::Stager;

  __device__ __forceinline__ void prepare() {
    if constexpr (kScalesLast)
      inverse_ =
          quantize::reciprocal(quantize::Target{.given = epilogue_.arguments.gate.given}.given_scale());
  }

  // It may overwrite the sums.
  __device__ __forceinline__ void store(const Tile& tile, S::Sums& sums) {
    if constexpr (S::kTokensAreRows) {
      if (params_.bias) add_biases(sums);
      if (kStoredTokens * warp_ >= uniform(tile.tokens)) return;
      params_.out.element == Element::kFloat16 ? round_all<Half>(sums) : round_all<BFloat16>(sums);
      with_activation([&](auto activate) __attribute__((always_inline)) {
#pragma unroll
        for (int at = 0; at < kBlock / 2; ++at)
          sums[0][at / 4][at % 4] = activate(sums[0][at / 4][at % 4], sums[1][at / 4][at % 4]);
      });
      stage_quantised(tile, sums[0]);
    } else if constexpr (kScalesLast) {
      epilogue_.write_shared_factors(epilogue_.storage.epilogue_factors[warp_ / 4]);
      with_activation([&](auto activate)
                          __attribute__((always_inline)) { stage_scaled(tile, sums, activate); });
    } else {
      with_activation([&](auto activate)
                          __attribute__((always_inline)) { stage_activated(tile, sums, activate); });
    }
  }

 private:
  using Stager<S>::epilogue_, Stager<S>::params_, Stager<S>::warp_, Stager<S>::kScalesLast;
  using Stager<S>::open_chunk, Stager<S>::close_chunk, Stager<S>::place_in_line;

  template <activation::Function kFunction>
  struct Activation {
    const activation::GateInput& input;

    __device__ __forceinline__ float operator()(float gate, float up) const {
      return activation::gated<kFunction, activation::GpuMath>(gate, up, input);
    }
  };

  // Calls `body(activate)`.
  template <class Body>
  __device__ __forceinline__ void with_activation(Body body) const {
    using enum activation::Function;
    const activation::GateInput& input = epilogue_.arguments.gate.input;
    if (input.function == kSilu) return body(Activation<kSilu>{input});
    if (input.function == kGelu) return body(Activation<kGelu>{input});
    if (input.function == kGeluTanh) return body(Activation<kGeluTanh>{input});
    body(Activation<kClampedSwiglu>{input});
  }

  template <class T>
  __device__ __forceinline__ static float2 rounded(float low, float high) {
    return unpack_pair<T>(pack_pair<T>(low, high));
  }

  // A lane's upper row is a gate, and its lower row that gate's up. So a warp has 16 bytes of each token.
  template <class Activate>
  __device__ __forceinline__ void stage_activated(const Tile& tile, const S::Sums& sums, Activate activate) {
    using T = Float16<S::kKind.x>;
    const int lane = lane_id_afresh(), tokens = uniform(tile.tokens);
    const uint32_t own_row = lane * S::kChunkLineBytes + place_in_line(lane, warp_ % 4);
    const float bias = params_.bias ? epilogue_.bias() : -0.f;  // which keeps the sign of a zero
#pragma unroll
    for (int band = 0; band < S::kBands; ++band) {
      const float gate_bias = __shfl_sync(kAllLanes, bias, 16 * band + lane / 4),
                  up_bias = __shfl_sync(kAllLanes, bias, 16 * band + 8 + lane / 4);
#pragma unroll
      for (int first = 0; first < S::kMaxWidth; first += kChunkTokens) {
        if (first >= tokens) break;
        const uint32_t chunk = open_chunk();
#pragma unroll
        for (int token = first; token < first + kChunkTokens; token += kWarpSize) {
          if (token >= tokens) break;
          uint32_t pairs[4];
#pragma unroll
          for (int at = 0; at < 4; ++at) {
            const float* own = sums[band][token / 8 + at];
            const float2 gates = rounded<T>(own[0] + gate_bias, own[1] + gate_bias),
                         ups = rounded<T>(own[2] + up_bias, own[3] + up_bias);
            pairs[at] = pack_pair<T>(activate(gates.x, ups.x), activate(gates.y, ups.y));
          }
          store_matrices_transposed(chunk + own_row + (token - first) * S::kChunkLineBytes, pairs);
        }
        close_chunk(tile, chunk, first, (warp_ / 4 * S::kBands + band) * kBandColumns);
      }
    }
  }

  // As above, but a warp has 8 bytes of each token, which `stmatrix` cannot transpose.
  template <class Activate>
  __device__ __forceinline__ void stage_scaled(const Tile& tile, const S::Sums& sums, Activate activate) {
    const int lane = lane_id_afresh(), tokens = uniform(tile.tokens), own_token = lane % 4 * 2;
    const uint32_t own_byte =
        own_token * S::kChunkLineBytes + place_in_line(own_token, warp_ % 4 / 2) + warp_ % 2 * 8 + lane / 4;
    const float2* token_scales =
        reinterpret_cast<const float2*>(epilogue_.storage.epilogue_factors[warp_ / 4]) + lane % 4;
#pragma unroll
    for (int band = 0; band < S::kBands; ++band) {
      float column_scales[2], biases[2];
      epilogue_.gather_row_factors(band, lane, column_scales, biases);
#pragma unroll
      for (int first = 0; first < S::kMaxWidth; first += kChunkTokens) {
        if (first >= tokens) break;
        const uint32_t chunk = open_chunk();
#pragma unroll
        for (int token = first; token < lesser(first + kChunkTokens, S::kMaxWidth); token += 8) {
          if (token % kStoredTokens == 0 && token >= tokens) break;
          const float2 scales = token_scales[token / 2];
          auto finished = [&](int half) {
            const float* own = sums[band][token / 8] + 2 * half;
            return rounded<BFloat16>(finish(own[0], scales.x, column_scales[half], biases[half]),
                                     finish(own[1], scales.y, column_scales[half], biases[half]));
          };
          const float2 gates = finished(0), ups = finished(1);
          const uint32_t pair =
              pack_fp8_pair<E4M3>(activate(gates.x, ups.x) * inverse_, activate(gates.y, ups.y) * inverse_);
          const uint32_t target = chunk + own_byte + (token - first) * S::kChunkLineBytes;
          shared_at<uint8_t>(target) = static_cast<uint8_t>(pair);
          shared_at<uint8_t>(target + S::kChunkLineBytes) = static_cast<uint8_t>(pair >> 8);
        }
        close_chunk(tile, chunk, first, (warp_ / 4 * S::kBands + band) * kBandColumns);
      }
    }
  }

  // The rest is for tokens as rows. One band is gates and the other ups.
  __device__ __forceinline__ void add_biases(S::Sums& sums) const {
    float* factors = epilogue_.storage.epilogue_factors[warp_ / 4];
    const float2* own_biases = reinterpret_cast<const float2*>(factors) + lane_id_afresh() % 4;
    epilogue_.write_shared_factors(factors);
    epilogue_.sync_warpgroup();
#pragma unroll
    for (int group = 0; group < S::kColumns / 8; ++group) {
      const float2 biases = own_biases[4 * group];
#pragma unroll
      for (int at = 0; at < 4; ++at)
        sums[group / (kBlock / 8)][group % (kBlock / 8)][at] += at % 2 ? biases.y : biases.x;
    }
    epilogue_.sync_warpgroup();
  }

  template <class T>
  __device__ __forceinline__ static void round_all(S::Sums& sums) {
#pragma unroll
    for (int at = 0; at < kBlock / 2; ++at) {
      float &gate = sums[0][at / 4][at % 4], &up = sums[1][at / 4][at % 4];
      const float2 both = rounded<T>(gate, up);
      gate = both.x, up = both.y;
    }
  }

  // Four lanes hold a token's whole group, which is one line of the chunk.
  __device__ __forceinline__ void stage_quantised(const Tile& tile, const float (&values)[kBlock / 8][4]) {
    const Gate& gate = epilogue_.arguments.gate;
    const int lane = lane_id_afresh();
    const uint32_t chunk = open_chunk();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float magnitude = 0.f;
#pragma unroll
      for (int at = 0; at < kBlock / 4; ++at)
        magnitude = max_or_nan(magnitude, fabsf(values[at / 2][2 * half + at % 2]));
#pragma unroll
      for (int distance = 1; distance < 4; distance *= 2)
        magnitude = max_or_nan(magnitude, __shfl_xor_sync(kAllLanes, magnitude, distance));
      const float scale = epilogue_.arguments.gate_range.scale_for(magnitude),
                  inverse = quantize::reciprocal(scale);
      const int token = kStoredTokens * warp_ + 8 * half + lane / 4;
      if (lane % 4 == 0 && token < tile.tokens && tile.first_column < params_.columns) {
        gate.scales[(tile.first_token + token) * gate.scale_token_stride +
                    tile.first_column / S::kColumns * gate.scale_block_stride] = scale;
      }
      const uint32_t own_row = chunk + token % kChunkTokens * kLineBytes + lane % 4 * 2;
#pragma unroll
      for (int group = 0; group < kBlock / 8; ++group) {
        const float* own = values[group] + 2 * half;
        shared_at<uint16_t>(own_row + place_in_line(lane / 4, group / 2) + group % 2 * 8) =
            static_cast<uint16_t>(pack_fp8_pair<E4M3>(own[0] * inverse, own[1] * inverse));
      }
    }
    close_chunk(tile, chunk, warp_ / 4 * kChunkTokens, 0);
  }

  float inverse_ = 0.f;  // of the given scale
};

}  // namespace kernrt::gemm
