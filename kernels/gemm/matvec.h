// The kernel for a token or a few, on every GPU, and when it is the one to run.
#pragma once

#include <initializer_list>

#include "kernels/gemm/params.h"

namespace kernrt::gemm {

inline constexpr int kMatvecColumns = 16, kMatvecTokens = 8;

struct MatvecConfig {
  int32_t warps;                    // 4 or 8
  int32_t early_ctas, early_bytes;  // that prefetch while the predecessor runs, and how much of each row
};

inline int64_t weight_row_bytes(const Params& params) {
  return int64_t{params.depth} * bits_of(params.weight.element) / 8;
}

// Its order of summation is its own, so it cannot serve batch_invariant.
inline bool suits_matvec(const Params& params) {
  auto is_in_packs = [](const Operand& operand) {
    return !operand.transposed && (reinterpret_cast<uintptr_t>(operand.data) | operand.line_bytes) % 16 == 0;
  };
  for (const Factors* factors : {&params.x_scale, &params.weight_scale, &params.weight_zero}) {
    if (factors->block_stride != static_cast<int32_t>(factors->block_stride)) return false;
  }
  return params.tokens <= kMatvecTokens && params.batches == 1 && !params.indptr && !params.batch_invariant &&
         params.x.element != Element::kFloat32 && is_in_packs(params.x) && is_in_packs(params.weight) &&
         params.depth > 0 && params.depth < (1 << 28) && weight_row_bytes(params) % 16 == 0;
}

inline bool prefers_matvec(const Params& params, const Gpu& gpu) {
  return gpu.arch != 90 || params.tokens <= 2;
}

inline MatvecConfig configure_matvec(const Params& params, const Gpu& gpu) {
  constexpr int64_t kEarlyBytes = 8 << 20;
  const int64_t row_bytes = weight_row_bytes(params);
  const int32_t early_ctas = lesser(ceil_div(params.columns, kMatvecColumns), 2 * gpu.sm_count);
  return {.warps = 8,
          .early_ctas = early_ctas,
          .early_bytes =
              static_cast<int32_t>(lesser(row_bytes, kEarlyBytes / (early_ctas * kMatvecColumns) / 16 * 16))};
}

void run_matvec(const Params& params, const MatvecConfig& config, const Stream& stream);

}  // namespace kernrt::gemm
