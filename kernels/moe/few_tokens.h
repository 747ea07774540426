// The layer for a token or a few, on every GPU, and when it is the one to run.
#pragma once

#include "kernels/common/rows.h"
#include "kernels/moe/layer.h"

namespace kernrt::moe {

inline constexpr int32_t kFewChoices = 64;  // at most, of all tokens together

// Rows are cut into pieces. In FP8 a piece is four blocks, with a scale each.
inline constexpr int kPieceBytes = 512, kPieceBlocks = kPieceBytes / gemm::kBlock;

// Of a CTA's shared memory: for its copy of the inputs, and with its sums. More would leave L1 too little
// room for the loads in flight.
inline constexpr int kMostStagedBytes = 68 * 1024, kMostFewSharedBytes = 79 * 1024;

struct FewTokensConfig {
  int32_t ctas;   // or a multiple, where their sums would not fit
  int32_t warps;  // from 2 to 32, each with 4 KB in flight

  // How much of its share of `down` a CTA prefetches, from sm_90, while it copies its inputs.
  int32_t starting_bytes;
};

// A CTA takes half of an SM's registers, so each of its successor's finds just one place.
inline FewTokensConfig configure_few_tokens(const Gpu& gpu) {
  return {.ctas = gpu.sm_count, .warps = 16, .starting_bytes = 64 * 1024};
}

// For `hidden`, at a multiple of 16 bytes. With FP8 weights it is fp32, since `gate_and_quantize` rounds
// once.
inline int64_t few_tokens_scratch_bytes(int64_t tokens, int64_t top_k, int64_t intermediate) {
  return tokens * top_k <= kFewChoices ? tokens * top_k * intermediate * 4 : 0;
}

inline int64_t row_bytes_of(const Projection& projection, int32_t depth) {
  return int64_t{depth} * gemm::bits_of(projection.weight.element) / 8;
}

// Of `rows` inputs in shared memory, in the weights' type.
inline int64_t staged_bytes_of(const Projection& projection, int32_t depth, int64_t rows) {
  const int scale_bytes = gemm::is_fp8(projection.weight.element) ? kPieceBlocks * sizeof(float) : 0;
  return rows * ceil_div(row_bytes_of(projection, depth), kPieceBytes) * (kPieceBytes + scale_bytes);
}

// Its order of summation is its own, so it cannot serve batch_invariant. It takes no size of 0.
inline bool suits_few_tokens(const LayerParams& params) {
  const int64_t choices = int64_t{params.choices.tokens} * params.choices.top_k;
  auto are_packs = [](const void* data, int64_t bytes) {
    return (reinterpret_cast<intptr_t>(data) | bytes) % kPackBytes == 0;
  };
  auto suits = [&](const Projection& projection, int32_t depth, int64_t inputs) {
    const gemm::Operand& weight = projection.weight;
    return depth > 0 && !weight.transposed &&
           are_packs(weight.data,
                     weight.matrix_bytes | weight.line_bytes | row_bytes_of(projection, depth)) &&
           staged_bytes_of(projection, depth, inputs) <= kMostStagedBytes;
  };
  return !params.batch_invariant && size_of(params.dtype) == 2 && choices > 0 && choices <= kFewChoices &&
         params.gate_up.weight.element == params.down.weight.element &&
         are_packs(params.x, 2 * params.x_stride) && are_packs(params.out, 2 * params.out_stride) &&
         suits(params.gate_up, params.hidden, params.choices.tokens) &&
         suits(params.down, params.intermediate, choices);
}

// It reads an expert again for each further token that chooses it. With even routing, that should take less
// time than the launches that it saves.
inline bool prefers_few_tokens(const LayerParams& params) {
  constexpr double kSavedBytes = 20e6;
  const Choices& choices = params.choices;
  const double chance = static_cast<double>(choices.top_k) / greater(choices.experts, 1);
  const double repeats = choices.tokens * (choices.tokens - 1.) / 2 * choices.local_experts * chance * chance;
  return repeats * 3 * params.intermediate * row_bytes_of(params.gate_up, params.hidden) <= kSavedBytes;
}

void run_few_tokens(const LayerParams& params, const Stream& stream);

}  // namespace kernrt::moe
