// The kernel for 4-bit weights and a token or a few, on every GPU, and when it is the one to run.
#pragma once

#include "kernels/gemm/params.h"

namespace kernrt::gemm {

inline constexpr int kMatvecColumns = 16, kMatvecTokens = 8;  // at most, of a CTA

struct MatvecConfig {
  int32_t ctas_per_sm;                // of 8 warps: 2 or 3
  int32_t warps;                      // 4 or 8
  int32_t ctas, columns, wider_ctas;  // the first CTAs take one column more
  int32_t early_ctas, early_bytes;    // that prefetch while the predecessor runs, and how much of each row
};

// Its order of summation is its own, so it cannot serve batch_invariant.
inline bool suits_matvec(const Params& params) {
  return params.weight.element == Element::kInt4 && params.tokens <= kMatvecTokens && params.batches == 1 &&
         !params.indptr && !params.batch_invariant && params.depth > 0 && params.depth < (1 << 28) &&
         has_narrow_strides(params);
}

// Each further token costs it a pass through L1, and many columns make up for another kernel's longer start.
inline bool prefers_matvec(const Params& params) { return params.tokens <= 1 || params.columns <= 8192; }

// Instructions bound it, so every SM gets equally many CTAs. Room for more would let the next launch crowd
// some.
inline MatvecConfig configure_matvec(const Params& params, const Gpu& gpu) {
  const int32_t ctas =
      lesser(round_up(ceil_div(params.columns, kMatvecColumns), gpu.sm_count), params.columns);
  return {.ctas_per_sm = ctas == 3 * gpu.sm_count ? 3 : 2,
          .warps = ctas > 3 * gpu.sm_count ? 4 : 8,
          .ctas = ctas,
          .columns = params.columns / ctas,
          .wider_ctas = params.columns % ctas,
          .early_ctas = 3 * gpu.sm_count,
          .early_bytes = lesser(params.depth / 2, 512)};
}

void run_matvec(const Params& params, const MatvecConfig& config, const Stream& stream);

}  // namespace kernrt::gemm
