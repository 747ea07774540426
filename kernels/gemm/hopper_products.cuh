// One WGMMA of any width and of any kind's types, chosen by CuTe.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/numeric/numeric_types.hpp>

#include "kernels/gemm/hopper_storage.cuh"

#ifndef CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#error "Without CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED, CuTe would choose narrower instructions."
#endif

namespace kernrt::gemm {

template <Element kElement>
using CuteType = std::tuple_element_t<
    static_cast<int>(kElement),
    std::tuple<float, cute::half_t, cute::bfloat16_t, cute::float_e4m3_t, cute::float_e5m2_t, int8_t>>;

// Starts sum = weights * tokens, or adds that to it, for the first kWidth tokens. `weights` is a descriptor,
// or four registers of x's type.
template <Kind kKind, int kWidth, class Sum, int kGroups, class Weights>
__device__ __forceinline__ void start_product(Sum (&sum)[kGroups][4], const Weights& weights, uint64_t tokens,
                                              bool adds) {
  namespace gmma = cute::SM90::GMMA;
  using X = CuteType<kKind.x>;
  using Total = std::conditional_t<kKind.x == Element::kInt8, int32_t, float>;
  using Shape = cute::tuple<cute::Int<kBandColumns>, cute::Int<kWidth>, cute::Int<32>>;
  constexpr auto kMajorOfWeights = kKind.transposed_weight ? gmma::Major::MN : gmma::Major::K;
  constexpr auto kMajorOfTokens = kKind.transposed_x ? gmma::Major::MN : gmma::Major::K;
  const auto scale = adds ? gmma::ScaleOut::One : gmma::ScaleOut::Zero;
  [&]<int... kAt>(std::integer_sequence<int, kAt...>) {
    if constexpr (std::is_array_v<Weights>) {
      using Atom = decltype(gmma::rs_op_selector<X, X, Total, Shape>());
      Atom::fma(weights[0], weights[1], weights[2], weights[3], tokens, sum[kAt / 4][kAt % 4]..., scale);
    } else {
      using Atom = decltype(gmma::ss_op_selector<CuteType<kKind.weight>, X, Total, Shape, kMajorOfWeights,
                                                 kMajorOfTokens>());
      Atom::fma(weights, tokens, sum[kAt / 4][kAt % 4]..., scale);
    }
  }(std::make_integer_sequence<int, kWidth / 2>{});
}

// As hopper::pin, for the first kWidth tokens.
template <int kWidth, class Sum, int kGroups>
__device__ __forceinline__ void pin_first(Sum (&sum)[kGroups][4]) {
#pragma unroll
  for (int at = 0; at < kWidth / 2; ++at) cute::warpgroup_fence_operand(sum[at / 4][at % 4]);
}

}  // namespace kernrt::gemm
