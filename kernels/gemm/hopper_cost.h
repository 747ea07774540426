// An estimate of a choice's time, for ranking choices.
//
// The constants are microseconds and kilobytes on an H100, fitted so that the first in rank is near the
// fastest measured, over sweeps of every choice on a few hundred shapes. They are not physical limits.
#pragma once

#include <cmath>

#include "kernels/gemm/hopper_layout.h"

namespace kernrt::gemm {

// Of a band in one step, by Method.
struct StepCost {
  float per_16_tokens, of_weights, of_waiting;
};

inline constexpr StepCost kStepCosts[] = {{0.0152f, 0.0228f, 0.0501f},
                                          {0.0173f, 0.029f, 0.0988f},
                                          {0.0151f, 0.0603f, 0.0546f},
                                          {0.0174f, 0.149f, 0.125f}};
inline constexpr float kRowsGain = 1.02f, kThrottling = 0.158f, kIdling = 0.481f, kUneven = 0.108f,
                       kRereading = 1.89f;
inline constexpr float kCrowding = 0.778f, kClusterCrowding = 0.897f;
// In a model, clusters that leave half the places empty gather on the SMs that the launch before frees first.
inline constexpr float kGathering = 0.04f;
// With dozens of tokens: so do narrow CTAs without clusters, and memory is slower for more rows at once, and
// for all but a pair that halves the tokens.
inline constexpr float kGatheringUnsplit = 0.06f, kManyRows = 0.04f, kUnhalved = 0.02f;
inline constexpr float kSmRate = 157.0f, kL2Rate = 14800.0f, kMemoryRate = 3440.0f, kLatency = 0.387f;
inline constexpr float kWideStart = 0.102f, kPairing = 0.101f, kFillingGain = 1.09f, kWideSplitGain = 0.203f;
inline constexpr float kStoring = 1.18f, kEachStaged = 3.97e-05f;
inline constexpr float kSplitting = 1.78f, kEachPart = 0.0821f, kEachDumped = 0.000274f;

inline float estimate_time(const Params& params, const Gpu& gpu, const Choice& choice) {
  const Method method = method_of(params);
  const TileShape shape = shape_of(choice.tile, method);
  const int32_t token_pair = choice.sharing == Sharing::kWeights ? 2 : 1,
                column_pair = choice.sharing == Sharing::kTokens ? 2 : 1;
  const int32_t cluster = token_pair * column_pair * choice.split;
  // Groups are ragged, and tokens as rows are padded to 64. Those of a routing have a known spread.
  const auto spread =
      static_cast<int32_t>(params.likely_tokens > 0 ? 2 * std::sqrt(typical_tokens(params)) : 0);
  const int32_t tokens = typical_tokens(params) + (params.indptr && shape.tokens_are_rows() ? 32 : spread);
  const int32_t token_units = ceil_div(tokens, token_pair * choice.width);
  const auto width = static_cast<float>(
      params.indptr ? fitting_width(ceil_div(tokens, token_units), shape.tokens_are_rows()) : choice.width);
  const auto columns = static_cast<float>(shape.columns());

  const float units = static_cast<float>(busy_segments(params)) * token_units *
                      ceil_div(params.columns, column_pair * shape.columns());
  const float waves = std::ceil(units / resident_clusters(gpu, shape.ctas_per_sm, cluster));
  const float ctas = std::ceil(units / waves) * cluster, busy = lesser(ctas / gpu.sm_count, 1.f);
  const float steps = waves * ceil_div(count_steps(params), choice.split);
  // Narrow CTAs may land on one SM while another has none.
  const float crowd = ctas > gpu.sm_count      ? 2.f
                      : shape.ctas_per_sm == 1 ? 1.f
                                               : 1.f + busy * (cluster > 2 ? kClusterCrowding : kCrowding);

  const StepCost& cost = kStepCosts[static_cast<int>(method)];
  const float products = cost.per_16_tokens * width / 16;
  const float band = method == Method::kDequantised ? products + cost.of_weights
                                                    : greater(products, products / 2 + cost.of_weights) *
                                                          (shape.tokens_are_rows() ? kRowsGain : 1.f);
  const float weight_kb = shape.weight_bytes() / 1e3f,
              token_kb = shape.token_lines() * width * kLineBytes / 1e3f;
  const float stages = lesser<float>(kMaxStages, std::floor((shared_bytes_of(shape) - shape.header_bytes()) /
                                                            1e3f / (weight_kb + token_kb)));
  const float rereading = token_units > 1 ? kRereading : 1.f;
  const float all_tokens = static_cast<float>(params.batches) * likely_tokens(params);
  const float memory_kb =
      (bytes_of_weights(params) +
       all_tokens * (params.depth * (bits_of(params.x.element) / 8.f) + 2.f * params.columns)) /
      1e3f;

  const bool gathers = shape.ctas_per_sm > 1 && choice.split > 1 && ctas <= gpu.sm_count && tokens <= 64 &&
                       method != Method::kDequantised;

  float hindrance = gathers ? kGathering : 0.f;
  if (tokens > 16 && tokens <= 192 && !params.indptr && !has_step_scales(method)) {
    if (shape.ctas_per_sm > 1 && choice.split == 1 && ctas <= gpu.sm_count) hindrance += kGatheringUnsplit;
    if (ctas / (choice.split * token_pair) * columns > 16384) hindrance += kManyRows;
    if (token_units > 1 || token_pair == 1) hindrance += kUnhalved;
  }

  // Bounds that are nearly equal hinder each other.
  const float bounds[] = {
      steps * shape.bands *
          greater(shape.consumers * band * crowd * (1.f + kThrottling * busy), band + cost.of_waiting),
      steps * (weight_kb + token_kb) * crowd / kSmRate,
      steps * ctas * (weight_kb / token_pair * rereading + token_kb / column_pair) / kL2Rate,
      steps * kLatency * rereading / stages,
      memory_kb / kMemoryRate *
          (1.f + kIdling * (1.f - busy) * (1.f - busy) + hindrance +
           (ctas > gpu.sm_count ? kUneven * (2.f - ctas / gpu.sm_count) : 0.f)),
  };
  float fourth_powers = 0.f;
  for (float bound : bounds) fourth_powers += bound * bound * bound * bound;

  const float ending = choice.split > 1
                           ? kSplitting + kEachPart * choice.split + kEachDumped * columns * width
                           : kStoring + kEachStaged * columns * width;
  const float starting =
      (shape.ctas_per_sm == 1 ? kWideStart : 0.f) + (token_pair * column_pair > 1 ? kPairing : 0.f);
  const float gains = (ctas > 1.4f * gpu.sm_count ? kFillingGain : 0.f) +
                      (shape.ctas_per_sm == 1 && choice.split > 1 ? kWideSplitGain : 0.f);
  return starting - gains + std::sqrt(std::sqrt(fourth_powers)) + waves * ending;
}

}  // namespace kernrt::gemm
