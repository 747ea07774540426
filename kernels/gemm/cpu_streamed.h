// Products with few tokens, which are bound by reading the weights. Both operands are read where they lie.
// A vector's lanes run along the depth, and are added up at the end.
#pragma once

#include "kernels/gemm/cpu_arithmetic.h"

namespace kernrt::gemm {

template <class Math, class X, class Weight>
class StreamedKernel {
 public:
  static void run(const Params& params, const Task& task, Sums& sums) {
    for (int column = 0; column < task.columns; column += kStripColumns) {
      for (int token = 0; token < task.tokens; token += kMostTokens) {
        if (task.tokens - token == 1) {
          run_strip<1>(params, task, token, column, sums);
        } else if (task.tokens - token == 2) {
          run_strip<2>(params, task, token, column, sums);
        } else {
          run_strip<kMostTokens>(params, task, token, column, sums);
        }
      }
    }
  }

 private:
  using Isa = typename Math::Isa;
  using Words = typename Math::Words;
  using Sum = typename Math::Sum;
  using WeightLine = Line<Math, Weight>;
  static constexpr int kStripColumns = 4, kMostTokens = 4;

  template <int kTokens>
  static void run_strip(const Params& params, const Task& task, int token, int column, Sums& sums) {
    constexpr int kColumns = lesser(kStripColumns, Isa::kRegisters / 2 / kTokens);
    for (int part = 0; part < kStripColumns; part += kColumns)
      run_tile<kTokens, kColumns>(params, task, token, column + part, sums);
  }

  // A tile that passes the task's edge repeats its last token or column.
  template <int kTokens, int kColumns>
  [[gnu::noinline, gnu::flatten]] static void run_tile(const Params& params, const Task& task,
                                                       int first_token, int first_column, Sums& sums) {
    const auto token_at = [&](int t) { return task.first_token + lesser(first_token + t, task.tokens - 1); };
    const auto column_at = [&](int c) {
      return task.first_column + lesser(first_column + c, task.columns - 1);
    };
    Line<Math, X> x[kTokens];
    WeightLine weights[kColumns];
#pragma GCC unroll 4
    for (int t = 0; t < kTokens; ++t) x[t] = {params, params.x, task.batch, token_at(t)};
#pragma GCC unroll 4
    for (int c = 0; c < kColumns; ++c) weights[c] = {params, params.weight, task.matrix, column_at(c)};

    Sum tile[kTokens * kColumns] = {}, scaled[kTokens * kColumns] = {};
    const uintptr_t to_next_strip = kStripColumns * params.weight.line_bytes;
    const auto accumulate = [&](int64_t at, auto... count) {
      Words tokens[kTokens];
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t) tokens[t] = x[t].read(at, count...);
#pragma GCC unroll 4
      for (int c = 0; c < kColumns; ++c) {
        prefetch(reinterpret_cast<uintptr_t>(weights[c].address(at)) + to_next_strip);
        const Words column = weights[c].read(at, count...);
#pragma GCC unroll 4
        for (int t = 0; t < kTokens; ++t)
          tile[t * kColumns + c] = Math::multiply_add(column, tokens[t], tile[t * kColumns + c]);
      }
    };

    // A span has one scale.
    const bool blocked = std::is_same_v<Weight, Fp8> && params.blocked;
    const int64_t span_size = WeightLine::kHasGroups ? params.group_size : blocked ? kBlock : params.depth;
    for (int64_t span = 0, at = 0; at < params.depth; ++span) {
      const int64_t end = lesser<int64_t>(at + span_size, params.depth);
      if constexpr (WeightLine::kHasGroups) {
#pragma GCC unroll 4
        for (int c = 0; c < kColumns; ++c) weights[c].enter_group(params, span);
      }
      for (; at + Math::kPerVector <= end; at += Math::kPerVector) accumulate(at);
      if constexpr (!WeightLine::kHasGroups) {
        if (at < end) accumulate(at, end - at);
      }
      at = end;
      if constexpr (std::is_same_v<Weight, Fp8>) {
        if (!blocked) break;
#pragma GCC unroll 16
        for (int i = 0; i < kTokens * kColumns; ++i) {
          const float scale = scale_at(params.x_scale, task.batch, token_at(i / kColumns), span) *
                              scale_at(params.weight_scale, task.matrix, column_at(i % kColumns), span);
          scaled[i] = Isa::fma(tile[i], scale - Sum{}, scaled[i]);
          tile[i] = Sum{};
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kTokens * kColumns; ++i) {
      const Sum total = add_lanes(blocked ? scaled[i] : tile[i]);
      sums.at[first_token + i / kColumns][first_column + i % kColumns] = Words(total)[0];
    }
  }

  static Sum add_lanes(Sum lanes) {
#pragma GCC unroll 4
    for (int distance = Isa::kLanes / 2; distance > 0; distance /= 2)
      lanes += __builtin_shuffle(lanes, lane_index<Isa>() ^ distance);
    return lanes;
  }
};

}  // namespace kernrt::gemm
