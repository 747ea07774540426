// From a token's q, k and v to attention's inputs: RMSNorm of each head, rotation, and the paged cache.
// Each step rounds to the inputs' dtype, as the separate ops do.
#pragma once

#include "kernels/cache/params.h"
#include "kernels/rope/params.h"

namespace kernrt::qkv {

// A head stays in the registers of one CTA, which has a thread for each of its pairs.
inline constexpr int kMaxDim = 1024;

struct Norm {
  const void *q_weight, *k_weight;  // null for heads that are not normalised
  float eps, weight_offset;
};

struct Params {
  int32_t q_heads;
  int alignment;  // as in cache::Shape, over all the arrays of heads and the weights
  Norm norm;
  rope::Angles angles;
  Heads q, out;          // may be the same
  cache::Params append;  // of k as it arrives
};

void run_cpu(const Params& params);
void run_cuda(const Params& params, const Stream& stream);

}  // namespace kernrt::qkv
