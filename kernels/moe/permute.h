// Copies each token to the rows that its choices were sorted into.
#pragma once

#include "kernels/moe/sort.h"

namespace kernrt::moe {

// Rows are copied in words of 1, 2, 4, 8 or 16 bytes. Strides are in bytes.
struct PermuteParams {
  IndexArray order;
  Divisor top_k;
  int32_t tokens, rows;
  int32_t word_bytes;
  int64_t words;  // of a row
  const char* x;
  char* out;
  int64_t x_stride, x_word_stride, out_stride, out_word_stride;

  // Or kSkipped for a row of zeros, or kBadExpert for one of all ones: NaN in every format, and -1.
  KERNRT_HD int32_t token_of(int32_t row) const {
    const int64_t number = order[row];
    if (number == kUnused) return kSkipped;
    if (number < 0 || number >= int64_t{tokens} * top_k.value()) return kBadExpert;
    return top_k.quotient(static_cast<int32_t>(number));
  }
};

void run_cpu(const PermuteParams& params);
void run_cuda(const PermuteParams& params, const Stream& stream);

}  // namespace kernrt::moe
