// Choosing each token's experts from a router's logits.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/rows.h"

namespace kernrt::route {

enum class Scoring : int32_t { kSoftmax, kSigmoid };

// Runs of experts, of which only the `kept` best are candidates.
struct Groups {
  int32_t count, kept;
  Divisor size;

  // Groups of one rank as their experts do, so the best experts lie in the best groups.
  KERNRT_HD bool narrow_the_choice() const { return kept < count && size.value() > 1; }
};

struct Params {
  int32_t tokens, experts, top_k;  // top_k is at most the number of candidates
  Scoring scoring;
  Groups groups;
  bool renormalize;
  float scale;
  DType dtype, bias_dtype;
  const void* bias;  // null, or one for each expert
  Rows logits, weights, ids;
};

void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::route
