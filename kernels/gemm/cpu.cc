// Matrix products on the CPU: cuts them into tasks, picks a kernel for each, and finishes its sums.
#include <algorithm>

#include "kernels/common/cpu_rows.h"
#include "kernels/gemm/cpu_vectors.h"
#include "kernels/gemm/segments.h"

namespace kernrt::gemm {
namespace {

using simd::Floats;
using simd::kLanes;

// The products that repay the waking of a thread.
constexpr int64_t kProductsPerRange = 1 << 18;

CpuKernels choose_kernels(const Params& params, [[maybe_unused]] InstructionSet instructions) {
#ifdef __x86_64__
  if (instructions >= InstructionSet::kAvx512)
    return avx512_kernels(params, instructions == InstructionSet::kAvx512Bf16);
  if (instructions == InstructionSet::kAvx2) return avx2_kernels(params);
#endif
  return baseline_kernels(params);
}

// Beyond this many tokens, packing the weights repays its cost: sooner if they take work to decode.
int most_streamed_tokens(Element weight) { return is_fp8(weight) || weight == Element::kInt4 ? 8 : 16; }

bool streams(const Params& params, const Segment& segment) {
  return segment.tokens <= most_streamed_tokens(params.weight.element) && !params.batch_invariant &&
         !params.x.transposed && !params.weight.transposed;
}

// A band is a task's tokens, by all columns. A segment's bands are of about equal size.
int64_t count_bands(const Segment& segment) { return ceil_div<int64_t>(segment.tokens, kTaskTokens); }

Task task_of(const Params& params, const Segment& segment, int64_t band, int64_t strip) {
  const auto edge = [&](int64_t at) {
    return static_cast<int32_t>(segment.tokens * at / count_bands(segment));
  };
  const auto column = static_cast<int32_t>(strip * kTaskColumns);
  return {.batch = segment.batch,
          .matrix = segment.matrix,
          .first_token = segment.first_token + edge(band),
          .tokens = edge(band + 1) - edge(band),
          .first_column = column,
          .columns = lesser(kTaskColumns, params.columns - column)};
}

char* results_at(const Params& params, const Task& task, int token) {
  const int64_t offset = params.out.offset(task.batch, task.first_token + token, task.first_column);
  return static_cast<char*>(params.out.data) + offset * (bits_of(params.out.element) / 8);
}

// All ones are NaN in each type, or -1.
void write_without_matrix(const Params& params, const Task& task) {
  for (int token = 0; token < task.tokens; ++token) {
    std::memset(results_at(params, task, token), task.matrix == kPadding ? 0 : 0xff,
                task.columns * bits_of(params.out.element) / 8);
  }
}

void read_floats(const void* array, Element element, int64_t offset, int64_t stride, int count,
                 float* target) {
  dispatch_float(static_cast<DType>(element), [&]<class T>() {
    T gathered[kTaskColumns] = {};
    for (int at = 0; at < count; ++at) gathered[at] = static_cast<const T*>(array)[offset + at * stride];
    for (int at = 0; at < kTaskColumns; at += kLanes) simd::store(target + at, simd::load(gathered + at));
  });
}

void write_floats(const Params& params, const Task& task, const Sums& sums) {
  float column_scales[kTaskColumns], biases[kTaskColumns] = {}, results[kTaskColumns] = {}, c[kTaskColumns];
  std::fill_n(column_scales, kTaskColumns, 1.f);
  for (int column = 0; params.scales_columns_last() && column < task.columns; ++column)
    column_scales[column] = scale_at(params.weight_scale, task.matrix, task.first_column + column);
  if (const Factors& bias = params.bias) {
    read_floats(bias.data, bias.element, bias.offset(task.matrix, task.first_column), bias.row_stride,
                task.columns, biases);
  }

  for (int token = 0; token < task.tokens; ++token) {
    const int32_t row = task.first_token + token;
    const float token_scale =
        params.alpha * (params.scales_tokens_last() ? scale_at(params.x_scale, task.batch, row) : 1.f);
    if (params.x.element == Element::kInt8) {
      for (int at = 0; at < task.columns; ++at) results[at] = static_cast<int32_t>(sums.at[token][at]);
    } else {
      for (int at = 0; at < task.columns; ++at) results[at] = __builtin_bit_cast(float, sums.at[token][at]);
    }
    for (int at = 0; at < kTaskColumns; ++at)
      results[at] = finish(results[at], token_scale, column_scales[at], biases[at]);
    if (params.c.data) {
      read_floats(params.c.data, params.c.element, params.c.offset(task.batch, row, task.first_column),
                  params.c.column_stride, task.columns, c);
      for (int at = 0; at < kTaskColumns; ++at) results[at] = __builtin_fmaf(params.beta, c[at], results[at]);
    }
    dispatch_float(static_cast<DType>(params.out.element), [&]<class T>() {
      T* out = reinterpret_cast<T*>(results_at(params, task, token));
      simd::for_each_vector(task.columns, [&](int64_t at, int count) {
        simd::store(out + at, simd::load(results + at), count);
      });
    });
  }
}

void run_task(const Params& params, const Task& task, CpuKernels::Kernel kernel) {
  if (task.matrix < 0) return write_without_matrix(params, task);
  Sums sums;
  if (params.depth > 0) {
    kernel(params, task, sums);
  } else {
    std::memset(&sums, 0, sizeof sums);
  }
  if (params.out.element != Element::kInt32)
    return simd::vectorised([&] { write_floats(params, task, sums); });
  for (int token = 0; token < task.tokens; ++token)
    std::memcpy(results_at(params, task, token), sums.at[token], task.columns * sizeof(int32_t));
}

}  // namespace

InstructionSet best_instruction_set() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("x86-64-v4"))
    return __builtin_cpu_supports("avx512bf16") ? InstructionSet::kAvx512Bf16 : InstructionSet::kAvx512;
  if (__builtin_cpu_supports("x86-64-v3")) return InstructionSet::kAvx2;
#endif
  return InstructionSet::kBaseline;
}

void run_cpu(const Params& params, InstructionSet instructions) {
  int64_t bands = 0;
  for (int32_t index = 0; index < segment_count(params); ++index)
    bands += count_bands(segment_at(params, index));
  if (bands == 0) return;
  const int64_t strips = ceil_div<int64_t>(params.columns, kTaskColumns);
  const int64_t task_products = int64_t{params.batches} * params.tokens / bands * kTaskColumns * params.depth;
  const CpuKernels kernels = choose_kernels(params, instructions);

  // A band's tasks are neighbours, so that its tokens stay in the cache while the weights pass.
  parallel_for(bands * strips, 1 + kProductsPerRange / (task_products + kTaskColumns),
               [&](int64_t begin, int64_t end) {
                 int32_t index = 0;
                 Segment segment = segment_at(params, index);
                 for (int64_t at = begin, first_band = 0; at < end; ++at) {
                   while (at / strips >= first_band + count_bands(segment)) {
                     first_band += count_bands(segment);
                     if (++index == segment_count(params)) return;  // another thread has changed the indptr
                     segment = segment_at(params, index);
                   }
                   run_task(params, task_of(params, segment, at / strips - first_band, at % strips),
                            streams(params, segment) ? kernels.streamed : kernels.packed);
                 }
               });
}

void run_cpu(const Params& params) { run_cpu(params, best_instruction_set()); }

}  // namespace kernrt::gemm
