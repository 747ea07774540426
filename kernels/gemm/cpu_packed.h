// Products with many tokens. For each block of the depth, the task's weights are converted into a panel whose
// lanes are columns. Tiles of tokens then multiply it, a word at a time, with their sums in registers.
//
// Every result is summed in order within a block, and then block by block. So its bits depend on nothing but
// its own token and column.
#pragma once

#include "kernels/gemm/cpu_arithmetic.h"

namespace kernrt::gemm {

template <class Math>
struct Panel {
  using Isa = typename Math::Isa;
  using Words = typename Math::Words;
  using Sum = typename Math::Sum;
  static constexpr int kLanes = Isa::kLanes, kSteps = kBlock / Math::kPerWord;
  static constexpr int kTileTokens = 6, kTileVectors = Isa::kRegisters / 8,
                       kTileColumns = kTileVectors * kLanes;

  // A block of one token or column.
  struct alignas(kCacheLine) Row {
    uint32_t words[kSteps];

    void set(int vector, Words values) { std::memcpy(words + vector * kLanes, &values, sizeof values); }
  };

  struct Scales {
    float tokens[kTileTokens], columns[kTaskColumns];
  };

  Words weights[kTaskColumns / kTileColumns][kSteps][kTileVectors];
  int steps;

  Words& at(int step, int column) {
    return weights[column / kTileColumns][step][column / kLanes % kTileVectors];
  }

  void set_columns(int column, const Row (&rows)[kLanes]) {
    for (int step = 0; step < steps; step += kLanes) {
      Words square[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = read_vector<Isa>(rows[lane].words + step);
      transpose<kLanes / 2>(square, std::make_index_sequence<kLanes>{});
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) at(step + lane, column) = square[lane];
    }
  }

  // Adds the products with `tokens` rows to their sums. `scales` may be null.
  template <int kTokens = kTileTokens>
  void multiply(const Row* x, int tokens, int columns, const Scales* scales, uint32_t (*sums)[kTaskColumns],
                Prefetcher& prefetcher) const {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return multiply<kTokens - 1>(x, tokens, columns, scales, sums, prefetcher);
    }
    for (int column = 0; column < columns; column += kTileColumns)
      multiply_tile<kTokens>(x, column, scales, sums, prefetcher);
  }

 private:
  template <int kTokens>
  [[gnu::noinline]] void multiply_tile(const Row* x, int column, const Scales* scales,
                                       uint32_t (*sums)[kTaskColumns], Prefetcher& prefetcher) const {
    Sum tile[kTokens * kTileVectors] = {};
    const auto& strip = weights[column / kTileColumns];
    Prefetcher ahead = prefetcher;
    int step = 0;
    do {
      ahead.step();
#pragma GCC unroll 6
      for (int t = 0; t < kTokens; ++t) {
        const Words token = Words{} + x[t].words[step];
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v)
          tile[t * kTileVectors + v] = Math::multiply_add(strip[step][v], token, tile[t * kTileVectors + v]);
      }
    } while (++step < steps);
    prefetcher = ahead;
#pragma GCC unroll 24
    for (int i = 0; i < kTokens * kTileVectors; ++i) {
      const int t = i / kTileVectors, c = column + i % kTileVectors * kLanes;
      Sum sum = read_vector<Isa, Sum>(&sums[t][c]);
      if constexpr (std::is_same_v<Sum, typename Isa::Floats>) {
        sum = scales ? Isa::fma(tile[i], read_vector<Isa, Sum>(scales->columns + c) * scales->tokens[t], sum)
                     : sum + tile[i];
      } else {
        sum += tile[i];
      }
      std::memcpy(&sums[t][c], &sum, sizeof sum);
    }
  }

  // Swaps the off-diagonal quarters of ever smaller squares.
  template <size_t kSide, size_t... kLane>
  [[gnu::always_inline]] static void transpose(Words (&square)[kLanes], std::index_sequence<kLane...> lanes) {
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      if (row & kSide) continue;
      const Words upper = square[row], lower = square[row | kSide];
      square[row] =
          __builtin_shuffle(upper, lower, Words{(kLane & kSide ? kLanes + kLane - kSide : kLane)...});
      square[row | kSide] =
          __builtin_shuffle(upper, lower, Words{(kLane & kSide ? kLanes + kLane : kLane + kSide)...});
    }
    if constexpr (kSide > 1) transpose<kSide / 2>(square, lanes);
  }
};

template <class Math, class X, class Weight>
class PackedKernel {
 public:
  static void run(const Params& params, const Task& task, Sums& sums) {
    std::memset(sums.at, 0, task.tokens * sizeof sums.at[0]);
    Panel<Math> panel;
    typename Panel<Math>::Scales scales;
    Row x[kTileTokens];
    for (int64_t first = 0; first < params.depth; first += kBlock) {
      const Span span{static_cast<int32_t>(first),
                      static_cast<int32_t>(lesser<int64_t>(kBlock, params.depth - first))};
      fill_panel(params, task, span, panel);
      for (int c = 0; params.blocked && c < kTaskColumns; ++c)
        scales.columns[c] = scale_at(params.weight_scale, task.matrix, column_at(task, c), first / kBlock);
      const int64_t next = first + kBlock;
      Prefetcher next_panel(params.weight, task.matrix, task.first_column,
                            next < params.depth ? task.columns : 0, next);

      for (int token = 0; token < task.tokens; token += kTileTokens) {
        const int tokens = lesser(kTileTokens, task.tokens - token);
        fill_tile(params, task.batch, task.first_token + token, tokens, span, x);
        for (int t = 0; params.blocked && t < tokens; ++t)
          scales.tokens[t] =
              scale_at(params.x_scale, task.batch, task.first_token + token + t, first / kBlock);
        const bool is_last = token + tokens == task.tokens;
        prefetch_tile(params, task, is_last ? 0 : token + tokens, is_last ? next : first);
        panel.multiply(x, tokens, task.columns, params.blocked ? &scales : nullptr, sums.at + token,
                       next_panel);
      }
      next_panel.finish();
    }
  }

 private:
  using Isa = typename Math::Isa;
  using Words = typename Math::Words;
  using Row = typename Panel<Math>::Row;
  static constexpr int kLanes = Isa::kLanes, kTileTokens = Panel<Math>::kTileTokens;
  static constexpr bool kMayBeTransposed = sizeof(X) > 1;

  // Of the depth.
  struct Span {
    int32_t first, count;
  };

  // Past the task's edge, its last column.
  static int32_t column_at(const Task& task, int column) {
    return task.first_column + lesser(column, task.columns - 1);
  }

  [[gnu::always_inline]] static void prefetch_tile(const Params& params, const Task& task, int token,
                                                   int64_t first_depth) {
    if (params.x.transposed) return;  // tiles share their cache lines
    const int tokens = lesser(kTileTokens, task.tokens - token);
    Prefetcher(params.x, task.batch, task.first_token + token, tokens, first_depth).finish();
  }

  template <class T>
  static void fill_row(const Params& params, Line<Math, T> line, Span span, Row& row) {
    int at = 0;
    if constexpr (Line<Math, T>::kHasGroups) {
      for (int64_t group = span.first / params.group_size; at < span.count; ++group) {
        line.enter_group(params, group);
        const int64_t end = lesser<int64_t>(span.count, (group + 1) * params.group_size - span.first);
        for (; at < end; at += Math::kPerVector) row.set(at / Math::kPerVector, line.read(span.first + at));
      }
    } else {
      for (; at + Math::kPerVector <= span.count; at += Math::kPerVector)
        row.set(at / Math::kPerVector, line.read(span.first + at));
      if (at < span.count) row.set(at / Math::kPerVector, line.read(span.first + at, span.count - at));
    }
  }

  static void fill_tile(const Params& params, int32_t batch, int32_t first_token, int tokens, Span span,
                        Row* rows) {
    if constexpr (kMayBeTransposed) {
      if (params.x.transposed) {
        X gathered[kTileTokens][kBlock];
        for (int at = 0; at < span.count; ++at) {
          const X* line = reinterpret_cast<const X*>(line_at(params.x, batch, span.first + at)) + first_token;
#pragma GCC unroll 6
          for (int t = 0; t < kTileTokens; ++t) gathered[t][at] = line[lesser(t, tokens - 1)];
        }
        for (int t = 0; t < tokens; ++t)
          fill_row<X>(params, {params, Operand{gathered[t]}, 0, 0}, {0, span.count}, rows[t]);
        return;
      }
    }
    for (int t = 0; t < tokens; ++t)
      fill_row<X>(params, {params, params.x, batch, first_token + t}, span, rows[t]);
  }

  static void fill_panel(const Params& params, const Task& task, Span span, Panel<Math>& panel) {
    panel.steps = ceil_div(span.count, Math::kPerWord);
    const int columns = round_up(task.columns, Panel<Math>::kTileColumns);
    if constexpr (kMayBeTransposed && std::is_same_v<X, Weight>) {
      if (params.weight.transposed) return fill_panel_from_transposed(params, task, span, columns, panel);
    }
    for (int column = 0; column < columns; column += kLanes) {
      Row rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        fill_row<Weight>(params, {params, params.weight, task.matrix, column_at(task, column + lane)}, span,
                         rows[lane]);
      panel.set_columns(column, rows);
    }
  }

  // The columns are lanes already. A word of two bf16 is the high halves of two fp32.
  static void fill_panel_from_transposed(const Params& params, const Task& task, Span span, int columns,
                                         Panel<Math>& panel) {
    const auto read = [&](int at, int column) {
      const int count = task.columns - column;
      if (at >= span.count || count <= 0) return Words{};
      const Line<FloatMath<Isa>, Weight> line(params, params.weight, task.matrix, span.first + at);
      return count >= kLanes ? line.read(task.first_column + column)
                             : line.read(task.first_column + column, count);
    };
    for (int step = 0; step < panel.steps; ++step) {
      for (int column = 0; column < columns; column += kLanes) {
        panel.at(step, column) = Math::kPerWord == 1
                                     ? read(step, column)
                                     : read(2 * step, column) >> 16 | read(2 * step + 1, column);
      }
    }
  }
};

}  // namespace kernrt::gemm
