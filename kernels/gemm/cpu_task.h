// What cpu.cc asks of the kernels, which are compiled once for each instruction set.
#pragma once

#include "kernels/gemm/params.h"

namespace kernrt::gemm {

// With a panel of weights, a task's sums make about 90 KB of stack.
inline constexpr int kTaskTokens = 192, kTaskColumns = 64;

// Some tokens of a segment by some columns, over the whole depth. None of the three is empty.
struct Task {
  int32_t batch, matrix, first_token, tokens, first_column, columns;
};

// The bits of fp32, or of int32 from int8.
struct alignas(64) Sums {
  uint32_t at[kTaskTokens][kTaskColumns];
};

// Both set a task's sums, each in an order of its own.
struct CpuKernels {
  using Kernel = void (*)(const Params& params, const Task& task, Sums& sums);
  Kernel streamed;  // for few tokens; neither operand may be transposed
  Kernel packed;
};

enum class InstructionSet { kBaseline, kAvx2, kAvx512, kAvx512Bf16 };

CpuKernels baseline_kernels(const Params& params);
CpuKernels avx2_kernels(const Params& params);
CpuKernels avx512_kernels(const Params& params, bool has_bf16);

InstructionSet best_instruction_set();
// Tests pass the lesser sets too.
void run_cpu(const Params& params, InstructionSet instructions);

}  // namespace kernrt::gemm
